"""The hidden states that the learner reads for the estimator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.arithmetic import counting
from t2spo_ray.types import steps_of
from tests.helpers import Learner, small


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["model.packing=false"],
        ["learner.lora.rank=2"],
        ["algorithm.kl=0.1"],
        ["algorithm.kl=0.1", "model.packing=false"],
    ],
    ids=str,
)
def test_they_are_the_starting_policys_at_half_its_depth_whatever_it_has_learned(policy, played, options):
    config = small("estimator.features=hidden", "algorithm.kl=0", "learner.microbatch_tokens=300", *options)
    learner = Learner(policy, config)
    with torch.no_grad():
        for weight in learner.policy.parameters:
            weight += 0.1 * torch.randn_like(weight)
    model = AutoModelForCausalLM.from_pretrained(policy)
    layers = model.config.num_hidden_layers
    model.model.norm = torch.nn.Identity()
    with torch.no_grad():
        expected = [
            model(torch.tensor(step.prompt[None]).long(), output_hidden_states=True).hidden_states[(layers + 1) // 2]
            for step in steps_of(played)
        ]
    assert learner.read(played)["hidden"] == pytest.approx(
        np.concatenate([each.mean(1) for each in expected]), abs=1e-4
    )
    assert learner.policy.model.config.num_hidden_layers == layers


@pytest.mark.slow
def test_with_a_kl_term_they_come_from_its_pass_and_leave_its_result_alone(policy, played):
    def read(features):
        learner = Learner(policy, small(f"estimator.features={features}", "algorithm.kl=0.1"))
        with counting(passes := []):
            return np.concatenate(learner.read(played)["reference"]), len(passes)

    (without, passes), (with_them, more_passes) = read("words"), read("hidden")
    assert with_them == pytest.approx(without, abs=1e-5) and more_passes == passes


@pytest.mark.slow
def test_a_step_whose_reply_was_forced_has_them_too(policy, played):
    step = played[0].steps[0]
    forced = replace(step, reply=replace(step.reply, allowed=[[int(token)] for token in step.reply.ids]))
    learner = Learner(policy, small("estimator.features=hidden", "algorithm.kl=0.1"))
    readings = learner.read([replace(played[0], steps=[forced])])
    assert readings["hidden"][0] == pytest.approx(learner.read(played)["hidden"][0], abs=1e-4)
    assert not readings["reference"][0].any()
