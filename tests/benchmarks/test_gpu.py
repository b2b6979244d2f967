"""`python -m benchmarks.gpu` at its tiny size. It does not compile here, which would take minutes on a CPU."""

import sys
from functools import partial

import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.gradients import VARIANTS, check_gradient
from benchmarks.gpu.inputs import Setup, write_models
from benchmarks.gpu.runner import CheckFailed, Part, run_side_by_side
from learner import update

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@pytest.mark.slow
def test_every_part_passes_at_the_tiny_size(capfd):
    status = main(["--tiny", "--no-compile"])
    out, err = capfd.readouterr()
    assert status == 0, out + err
    reported = [line.partition(": ")[0] for line in out.splitlines()]
    assert {"generation", "tabpfn", "round", "checkpoint/full", "checkpoint/lora"} <= {*reported}
    assert {"gradient/full/packing", "gradient/lora/bfloat16+packing+checkpointing"} <= {*reported}
    assert reported.count("kernels") == 1 + 10


@pytest.mark.parametrize("variant", ["packing", "bfloat16"])
def test_a_wrong_gradient_fails_its_check(tmp_path, monkeypatch, variant):
    setup = Setup.of(tmp_path, tiny=True, compile=False)
    list(write_models(setup))
    right = update.k3
    monkeypatch.setattr(update, "k3", lambda logprob, reference: right(reference, logprob))
    with pytest.raises(CheckFailed, match="parameters are over"):
        list(check_gradient(setup, VARIANTS[variant]))


@pytest.mark.slow
def test_a_part_that_ends_its_process_does_not_hide_the_next(capfd):
    parts = [Part("dying", partial(sys.exit, 3)), Part("next", partial(iter, ["it ran"]))]
    assert run_side_by_side([parts], limit=300) == ["dying"]
    assert capfd.readouterr().out == "dying: FAILED: its process died with exit code 3\nnext: it ran\n"
