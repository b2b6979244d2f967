"""Each saving against the slow, obvious way."""

import asyncio
import inspect
import tracemalloc
from dataclasses import replace
from itertools import pairwise, permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from actors.rollout.engines import make_engine
from benchmarks import arithmetic
from benchmarks.arithmetic import attending, counting, learner_flops
from benchmarks.round import play, train
from benchmarks.workload import SIZES
from learner import logprobs
from learner.batching import Row, plan_microbatches, plan_minibatches
from learner.head import FusedHead, logprob_and_entropy, masked
from learner.logprobs import ForwardPass
from learner.loss import k3, surrogate
from t2spo_ray.method.outcome import outcome_advantage
from t2spo_ray.modeling import attention, cpu_attention, packing
from t2spo_ray.modeling.packing import ARCHITECTURES, Pack, enable_packing
from t2spo_ray.prompt import Prompt
from t2spo_ray.types import Reply
from tests import helpers
from tests.helpers import Learner, rows, small, steps, story
from tests.learner.test_update import flat, gradient, noise

CPU = torch.device("cpu")
SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), min_size=1, max_size=9)


def model(kind, **more):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {
        "vocab_size": 300,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "sliding_window": None,
        "initializer_range": 0.2,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | more)).eval()


@given(SEQUENCES)
def test_a_pack_holds_each_prefix_once_and_every_sequence(sequences):
    pack = Pack.of([Prompt(np.array(each, np.int32)) for each in sequences], CPU)
    assert pack.tokens.numel() == len({(*each[: end + 1],) for each in sequences for end in range(len(each))})
    for each, path in zip(sequences, pack.paths[pack.path_of], strict=True):
        assert pack.tokens[0, path[: len(each)]].tolist() == each
        assert pack.positions[0, path[: len(each)]].tolist() == [*range(len(each))]


def flash_attention(*given, **named):
    """What `varlen_attn` computes on a GPU. torch's own function checks the call first, on tensors without values."""
    call = SimpleNamespace(**inspect.signature(varlen_attn).bind(*given, **named).arguments)
    shaped = varlen_attn(*(each.to("meta") if torch.is_tensor(each) else each for each in given), **named)
    assert call.window_size == (-1, 0) and call.cu_seq_q.dtype == call.cu_seq_k.dtype == torch.int32
    assert all(each.is_contiguous() and each.dtype == call.query.dtype for each in (call.query, call.key, call.value))
    assert (call.max_q, call.max_k) == (call.cu_seq_q.diff().max(), call.cu_seq_k.diff().max())
    seen = torch.zeros((len(call.query), len(call.key)), dtype=torch.bool)
    for (start, end), keys in zip(pairwise(call.cu_seq_q), pairwise(call.cu_seq_k), strict=True):
        seen[start:end, slice(*keys)] = causal_lower_right(int(end - start), int(keys[1] - keys[0]))._materialize()
    by_head = (each.transpose(0, 1) for each in (call.query, call.key, call.value))
    found = torch.nn.functional.scaled_dot_product_attention(*by_head, seen, scale=call.scale, enable_gqa=True)
    return found.transpose(0, 1).reshape(shaped.shape)


KERNELS = {
    "blocks": {"LONG_PATH": 1},
    "path by path": {},
    "flash": {"has_flash_kernel": lambda *_: True, "varlen_attn": flash_attention},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES)
@settings(max_examples=8)
@given(SEQUENCES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_packing_changes_no_value_and_no_gradient(kind, kernel, sequences):
    found = []
    for packed in (True, False):
        network = model(kind)
        assert not packed or enable_packing(network)
        batch = [
            Row(Prompt(np.array([7, *each[:2]], np.int32)), np.array([*each[2:], 9], np.int32)) for each in sequences
        ]
        with pytest.MonkeyPatch.context() as patch:
            for name, value in KERNELS[kernel].items():
                patch.setattr(attention, name, value)
            patch.setattr(cpu_attention, "QUERY_BLOCK", 3)
            values = torch.cat(ForwardPass(CPU, torch.float32, packed).replies(network, batch, 0.7))
        (values * torch.tensor(noise(len(values)))).mean().backward()
        found.append((values, gradient(network.parameters())))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)


@given(SEQUENCES)
def test_attention_is_asked_for_each_pair_of_tokens_once(sequences):
    spans = Pack.of([Prompt(np.array(each, np.int32)) for each in sequences], CPU).spans
    asked = sum(sum(range(keys - own + 1, keys + 1)) for own, keys in zip(spans.queries, spans.keys, strict=True))
    assert asked == sum(map(len, {(*each[: end + 1],) for each in sequences for end in range(len(each))}))


@pytest.mark.gpus(1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_on_a_gpu_has_the_values_and_gradients_of_that_on_a_cpu(dtype):
    torch.manual_seed(0)
    queries, keys, found = [300, 1, 130], [300, 200, 400], []
    given = [torch.randn(sum(counts), heads, 128).to(dtype) for counts, heads in ((queries, 4), (keys, 2), (keys, 2))]
    for device, kind in (("cuda", dtype), ("cpu", torch.float32)):
        inputs = [each.to(device, kind, copy=True).requires_grad_() for each in given]
        assert attention.has_flash_kernel(*inputs) == (kind == torch.bfloat16)
        output = attention.attention(*inputs, attention.Spans.of(queries, keys, torch.device(device)), 0.1)
        found.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    for ours, right in zip(*found, strict=True):
        assert (ours.cpu() - right).norm() < 0.02 * right.norm()


class Waits(TorchFunctionMode):
    """Counts the calls at which Python would wait for a GPU: those that need a tensor's values, or copy blockingly."""

    READS = ("cpu", "item", "tolist", "nonzero", "masked_select", "__bool__", "__int__", "__float__", "__index__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        by = args[1] if name in ("__getitem__", "__setitem__") else None
        self.count += (
            name in self.READS
            or (name == "tensor" and "device" in kwargs)
            or isinstance(by, list)
            or (torch.is_tensor(by) and by.dtype == torch.bool)
        )
        return function(*args, **kwargs)


@pytest.mark.parametrize("algorithm", ["t2spo-gae", "ppo"])
def test_the_learner_waits_for_its_device_no_more_often_with_more_rows_and_passes(policy, played, algorithm):
    found, ended = [], [each for each in played if each.ending != "truncated"]
    for episodes in (ended[:1], ended):
        options = "algorithm.kl=0.1", "learner={minibatch: 999, microbatch_tokens: 200}"
        learner = Learner(policy, small(f"algorithm.name={algorithm}", *options))
        with counting(passes := []), Waits() as waits:
            learner.train(episodes, noise(len(steps(episodes))))
        found.append((len(passes), waits.count))
    (few, waits_of_few), (many, waits_of_many) = found
    assert many > 2 * few and 0 < waits_of_many == waits_of_few


@pytest.mark.parametrize("offset", [0, 30], ids=["plain keys", "keys with a large bias, as in Qwen2"])
def test_attention_in_blocks_loses_few_digits_in_bfloat16(offset):
    torch.manual_seed(0)
    query, key, value, upstream = (torch.randn(300, heads, 16) for heads in (4, 2, 2, 4))
    ours = [each.bfloat16().requires_grad_() for each in (query, key + offset, value)]
    exact = [each.detach().double().requires_grad_() for each in ours]
    found = cpu_attention.blockwise_attention(*ours, [*cpu_attention.query_blocks([300], [300])], 0.25)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(0, 1) for each in exact), is_causal=True, scale=0.25, enable_gqa=True
    ).transpose(0, 1)
    for each in (found, expected):
        each.backward(upstream.to(each.dtype))
    for rounded, right in [(found, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        assert (rounded - right).norm() < 0.015 * right.norm()


def test_the_benchmark_counts_no_more_arithmetic_than_the_learner_does(tmp_path):
    work = replace(SIZES["cpu"], tasks=1, group_size=2, max_steps=2, reply=30)
    work.write_model(tmp_path)
    config = work.config(old_logprobs="sampler")
    learner = Learner(tmp_path, config)
    episodes = asyncio.run(play(make_engine(tmp_path, (), config), work, learner))
    with counting(passes := []), attending(pairs := []), FlopCounterMode(display=False) as done:
        train(learner, episodes, config)
    counted = learner_flops(learner.policy.model, steps(episodes), sum(passes), sum(pairs))
    assert 0.8 < counted / done.get_total_flops() <= 1


def test_the_benchmark_counts_the_attention_of_a_shared_prefix_once(policy):
    learner = Learner(policy, small())
    sharing = [Row(Prompt(np.array([1, 2, 3, own], np.int32)), np.array([7, 8], np.int32)) for own in (4, 5)]
    with attending(pairs := []):
        learner.logprobs(sharing)
    assert pairs == [(1 + 2 + 3) + 2 * (4 + 5)]


def test_the_benchmark_times_a_plain_product_before_each_pass_of_an_update(policy, played, monkeypatch):
    monkeypatch.setattr(arithmetic, "LOOK_SECONDS", 0)
    learner, plain = Learner(policy, small()), arithmetic.PlainProduct("cpu", torch.float32)
    with counting(passes := []), plain.between_passes():
        learner.logprobs(rows(played)[:1])
        learner.logprobs(rows(played)[:1])
    assert len(plain.tflops) == len(passes) == 2
    assert plain.seconds == pytest.approx(sum(2 * 2048**3 / 1e12 / each for each in plain.tflops))


def test_decoding_with_shared_heads_equals_transformers_own():
    plain, ours = model("qwen2"), model("qwen2")
    enable_packing(ours)
    ids, mask = torch.arange(10).reshape(2, 5), torch.tensor([[1, 0, 1, 1, 1], [1] * 5])
    torch.testing.assert_close(ours(ids, mask).logits, plain(ids, mask).logits, atol=1e-5, rtol=0)


def test_other_architectures_and_sliding_windows_are_not_packed():
    assert not enable_packing(model("gemma2"))
    assert not enable_packing(model("mistral", sliding_window=4))


@given(SEQUENCES, st.integers(1, 30), st.integers(1, 3), st.booleans())
def test_dealing_loses_no_row_and_keeps_the_budget(sequences, budget, ranks, packed):
    batch = [Row(Prompt(np.array(each, np.int32)), np.ones(1, np.int32)) for each in sequences]
    groups = [group for part in plan_microbatches(batch, range(len(batch)), budget, ranks, packed) for group in part]
    assert sorted(index for group in groups for index in group) == [*range(len(batch))]
    for group in groups:
        pack = Pack.of([batch[index].inputs for index in group], CPU)
        tokens = pack.tokens.numel() if packed else pack.paths.size
        assert tokens <= budget or len(pack.paths) == 1


def test_ranks_get_equal_tokens():
    rng = np.random.default_rng(0)
    batch = [
        Row(Prompt(rng.integers(999, size=size, dtype=np.int32)), np.ones(1, np.int32))
        for size in rng.integers(5, 200, 400)
    ]
    loads = [
        sum(len(batch[at].inputs) for group in part for at in group)
        for part in plan_microbatches(batch, range(400), 999, 4, True)
    ]
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize("options", [[], ["learner.lora.rank=2"]], ids=str)
def test_logits_in_chunks_give_the_same_gradient(policy, played, monkeypatch, options):
    found = []
    for limit in (1 << 26, 5000):
        monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", limit)
        learner = Learner(policy, small(*options))
        learner.accumulate(learner.prepare(rows(played), noise(len(rows(played)))), range(40))
        found.append(gradient(learner.policy.parameters))
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-3)


@given(st.integers(0, 99), st.integers(0, 9), st.integers(1, 10), st.sampled_from([0.05, 1.0, 1.7]))
def test_the_fused_head_has_autograds_values_and_gradients(seed, tokens, chunk, temperature):
    torch.manual_seed(seed)
    given = hidden, weight = torch.randn(tokens, 4, requires_grad=True), torch.randn(11, 4, requires_grad=True)
    targets, upstream = torch.randint(11, (tokens,)), torch.randn(tokens, 2)
    allowed = [sorted({target, 0, 5}) if target % 2 else None for target in targets.tolist()]
    fused = FusedHead()(hidden, weight, targets, allowed, temperature, chunk)
    plain = logprob_and_entropy(masked(hidden @ weight.T, allowed), targets, temperature)
    found = [(each, *torch.autograd.grad(each, given, upstream)) for each in (fused, plain)]
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-4)


def test_rows_without_gradient_cost_nothing_and_change_nothing(policy, played):
    found, advantage = [], noise(40) * (np.arange(40) < 8)
    for entropy in (0, 1e-30):
        learner = Learner(policy, small(f"algorithm.entropy={entropy}"))
        batch = learner.prepare(rows(played)[:40], advantage)
        with counting(passes := []):
            loss = learner.accumulate(batch, range(40))["loss"]
        found.append((sum(passes), (loss, gradient(learner.policy.parameters))))
    assert found[0][0] < found[1][0] / 2
    torch.testing.assert_close(found[0][1], found[1][1], atol=1e-6, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("old", ["learner", "sampler"])
def test_a_whole_update_equals_plain_transformers_row_by_row(tmp_path, old):
    def forward(step):
        ids = torch.tensor(np.concatenate([step.prompt, step.reply.ids]), dtype=torch.long)
        every = plain(ids[None]).logits[0, len(step.prompt) - 1 : -1].log_softmax(-1)
        return every.gather(1, ids[len(step.prompt) :, None])[:, 0], -(every.exp() * every).sum(-1)

    shape = SIZES["cpu"].shape | {"num_hidden_layers": 1, "intermediate_size": 32}
    work = replace(SIZES["cpu"], shape=shape, tasks=1, group_size=4, max_steps=3, reply=6, minibatch=4)
    work.write_model(tmp_path)
    config = work.config(old_logprobs=old, lr=1e-4)
    ours, plain = Learner(tmp_path, config), AutoModelForCausalLM.from_pretrained(tmp_path)
    episodes, start = asyncio.run(play(make_engine(tmp_path, (), config), work, ours)), flat(ours)
    batch, algorithm, minibatches = steps(episodes), config.algorithm, ours._plan(episodes, 0)
    ours.train(episodes, np.zeros(len(batch)))

    advantage = torch.tensor(outcome_advantage(episodes, algorithm))
    before = [forward(step)[0].detach() for step in batch]
    adam = torch.optim.AdamW(plain.parameters(), config.learner.lr, weight_decay=config.learner.weight_decay)
    for chosen in minibatches:
        for at in chosen:
            logprob, entropy = forward(batch[at])
            loss = surrogate(logprob - before[at], advantage[at], algorithm)
            loss = loss + algorithm.kl * k3(logprob, before[at]) - algorithm.entropy * entropy
            (loss.sum() / (len(chosen) * work.reply)).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), config.learner.max_grad_norm)
        adam.step()
        adam.zero_grad()
    moved = torch.cat([each.detach().ravel() for each in plain.parameters()]) - start
    assert (flat(ours) - start - moved).norm() < 0.01 * moved.norm()


def test_the_engine_plays_the_same_episodes_unpacked(policy, played):
    assert story(helpers.play(policy, small("rollout.tasks=6", "model.packing=false"))) == story(played)


@pytest.mark.parametrize("packed", [True, False])
def test_a_growing_conversation_costs_one_pass_and_has_the_gradient_of_its_rows(packed):
    tokens = np.random.default_rng(0).integers(0, 300, 200).astype(np.int32)
    turns = [Row(Prompt(tokens[: at + 6]), tokens[at + 6 : at + 10]) for at in range(0, 200, 10)]
    assert plan_microbatches(turns, range(20), 50, 1, packed) == [[[*range(20)]]]
    found, seen = [], []
    for groups in ([turns], [[turn] for turn in turns]):
        enable_packing(network := model("llama"))
        network.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
        for group in groups:
            ForwardPass(CPU, torch.float32, packed).replies(network, group, 1.0)[0].sum().backward()
        found.append(torch.cat([parameter.grad.ravel() for parameter in network.parameters()]))
    assert seen[0] == 199 and Pack.of([turn.inputs for turn in turns], CPU).paths.shape == (1, 199)
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), max_size=12))
def test_each_sequence_is_covered_by_a_longest_one_that_begins_with_it(sequences):
    covers = packing.covering([Prompt(np.array(each, np.int32)) for each in sequences])
    assert all(sequences[cover][: len(each)] == each for each, cover in zip(sequences, covers, strict=True))
    kept = [sequences[cover] for cover in {*covers}]
    assert not any(other[: len(one)] == one for one, other in permutations(kept, 2))


def test_the_learner_holds_and_plans_a_conversation_in_linear_space(played):
    tokens = np.random.default_rng(0).integers(0, 300, 100_000).astype(np.int32)
    step = played[0].steps[0]
    turns = [
        replace(step, prompt=tokens[: at + 497], reply=Reply(tokens[at + 497 : at + 500], np.zeros(3, np.float32)))
        for at in range(0, len(tokens), 500)
    ]
    tracemalloc.start()
    batch = Row.of_steps(turns)
    plan = plan_microbatches(batch, range(200), 2048, 1, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan == [[[*range(200)]]]
    assert all(np.array_equal(row.inputs.ids, tokens[: 500 * turn + 499]) for turn, row in enumerate(batch))
    assert peak < 6 * tokens.nbytes  # a copy of each prompt would take 100 times that


def test_the_turns_of_a_conversation_stay_in_one_minibatch():
    episodes = [helpers.episode(4, member=member) for member in range(6)]
    growing = [
        replace(each, steps=[replace(s, prompt=np.arange(3 + at)) for at, s in enumerate(each.steps)])
        for each in episodes
    ]
    for given_episodes, whole, together in ((episodes, False, False), (episodes, True, True), (growing, False, True)):
        plan = plan_minibatches(given_episodes, 8, 0, whole=whole)
        assert sorted(np.ravel(plan)) == [*range(24)]
        assert all(len({step // 4 for step in part}) == 2 for part in plan) == together


@pytest.mark.slow
@pytest.mark.parametrize("packed", [True, False])
def test_several_threads_give_the_same_gradient_every_time(packed):
    rng, threads, found = np.random.default_rng(0), torch.get_num_threads(), set()
    alike = [Row(Prompt(np.arange(4, dtype=np.int32)), rng.integers(0, 300, 1).astype(np.int32)) for _ in range(4000)]
    enable_packing(network := model("llama"))
    torch.set_num_threads(2)
    try:
        for _ in range(20):
            network.zero_grad()
            ForwardPass(CPU, torch.float32, packed).replies(network, alike, 1.0)[0].sum().backward()
            found.add(network.model.norm.weight.grad.numpy().tobytes())
    finally:
        torch.set_num_threads(threads)
    assert len(found) == 1


def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights_and_are_saved(policy, played, tmp_path):
    config = small("model.dtype=bfloat16", "learner.lr=1e-6", "learner.weight_decay=0")
    learner, start = Learner(policy, config), flat(Learner(policy, small()))
    learner.train(played[:4], noise(len(steps(played[:4]))))
    assert {each.dtype for each in learner.policy.model.parameters()} == {torch.bfloat16}
    learner.save(tmp_path)
    saved = torch.cat([each.ravel() for each in AutoModelForCausalLM.from_pretrained(tmp_path).parameters()])
    assert saved.dtype == torch.float32 and (saved != start).float().mean() > 0.5 and (saved - start).abs().max() < 1e-5
    (restored := Learner(policy, config)).restore(tmp_path, 1)
    assert torch.equal(flat(restored), flat(learner)) and torch.equal(flat(learner), saved.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize(("error", "like"), [(0.01, "sampler"), (0.04, "learner")])
def test_auto_trusts_the_sampler_only_while_its_gap_is_small(policy, played, error, like):
    def off(step):
        return replace(step, reply=replace(step.reply, logprobs=step.reply.logprobs - np.float32(error)))

    episodes, found = [replace(each, steps=[*map(off, each.steps)]) for each in played], {}
    for old in ("auto", "learner", "sampler"):
        with counting(passes := []):
            Learner(policy, small(f"learner.old_logprobs={old}")).train(episodes, noise(len(steps(played))))
        found[old] = sum(passes)
    assert found["auto"] == found[like] and found["learner"] > found["sampler"]


def test_shuffling_by_group_gives_each_minibatch_few_tasks_and_every_step_once():
    episodes = [helpers.episode(4, group=group, member=member) for group in range(6) for member in range(2)]
    plans = [plan_minibatches(episodes, 16, seed, whole=False, by_group=True) for seed in range(2)]
    assert [[len({step // 8 for step in part}) for part in plan] for plan in plans] == [[2, 2, 2]] * 2
    assert sorted(np.ravel(plans[0])) == [*range(48)] and plans[0] != plans[1]
