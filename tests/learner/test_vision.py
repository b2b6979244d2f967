"""Vision-language models, at a tiny size: both engines and the learner compute what transformers does."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from actors.rollout.engines import Request, make_engine
from actors.rollout.engines.support import require_supported
from learner.batching import Row
from learner.export import export
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.modeling import vision
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.pictures import Picture, with_pictures
from t2spo_ray.runs.folder import RunFolder
from tests.commands import command
from tests.families import update, write_model
from tests.helpers import Learner, buckets, episode
from tests.learner.test_families import CHOICES, ROUNDING, forked_vllm, settings  # noqa: F401
from tests.seeing import SEEING, noise, write_seeing

CAT, DOG, WIDE = Picture.of(noise(0)), Picture.of(noise(1)), Picture.of(noise(2, 96, 32))
LONG = "hello there " * 70
"""Enough tokens for the prefix cache to keep them."""
REPLY = np.array([5, 6, 7, 8], np.int32)


def asked(text, *pictures):
    return with_pictures({"role": "user", "content": text}, pictures)


ANSWER = {"role": "assistant", "content": "the sum"}
CHATS = [
    [asked(LONG, CAT)],
    [asked(LONG, DOG)],
    [asked("hello")],
    [asked("what is there", WIDE, CAT)],
    [asked(LONG, CAT), ANSWER, asked("what is", WIDE)],
    [asked(LONG, DOG), ANSWER, asked("what is", WIDE), ANSWER, asked("there", CAT)],
]


def prompts_of(folder, config):
    return [*map(MessageEncoder(Chat.load(folder, config)).encode, CHATS)]


async def sample(engine, prompts):
    """A reply to each prompt, twice: as they join one batch at different times, and then one by one from the cache."""

    async def ask(number, prompt):
        for _ in range(number // 2 * 2):
            await asyncio.sleep(0)
        return await engine.generate(Request(prompt, 1.0, number, CHOICES if number % 2 else None, 3 + number))

    together = await asyncio.gather(*(ask(*each) for each in enumerate(prompts)))
    return [*together, *[await ask(*each) for each in enumerate(prompts)]]


def gap(learner, prompts, replies):
    rows = [Row(prompt, reply.ids, reply.allowed) for prompt, reply in zip(prompts * 2, replies, strict=True)]
    return np.abs(torch.cat(learner.logprobs(rows)).numpy() - np.concatenate([each.logprobs for each in replies])).max()


@torch.no_grad()
def assert_same_policy(learner, prompts, model, processor):
    """Each chat by itself, through transformers' own processor and whole model, against the learner's one batch."""
    found = learner.logprobs([Row(prompt, REPLY) for prompt in prompts])
    for chat, prompt, ours in zip(CHATS, prompts, found, strict=True):
        messages = [
            {"role": each["role"], "content": [*map(as_part, each.get("parts", [each["content"]]))]} for each in chat
        ]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert inputs["input_ids"][0].tolist() == prompt.ids.tolist()
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.tensor(REPLY[None, :-1]) * (name == "input_ids")], dim=1)
        del inputs["attention_mask"]
        theirs = model(**inputs).logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(REPLY)), REPLY]
        torch.testing.assert_close(ours, theirs, atol=ROUNDING, rtol=0)
    assert prompts[0].ids.tolist() == prompts[1].ids.tolist()
    assert (found[0] - found[1]).abs().max() > 10 * ROUNDING


def as_part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part.image()}


@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize("family", SEEING)
def test_the_learner_sees_what_transformers_does_and_so_do_its_checkpoint_and_export(tmp_path, family, rank):
    folder = tmp_path / "model"
    original, processor = write_seeing(family, folder)
    config = settings(folder, f"learner.lora.rank={rank}", "learner.recompute=true")
    learner, prompts = Learner(folder, config), prompts_of(folder, config)
    assert_same_policy(learner, prompts, original, processor)

    update(learner, prompts * 2, asyncio.run(sample(make_engine(folder, [0], config), prompts)))
    assert learner.policy.tower.encodings == 3
    run = RunFolder(tmp_path / "run")
    run.describe(config, {})
    with run.store.writing(run.checkpoint(1)) as checkpoint:
        learner.save(checkpoint, str(folder))
    restored = Learner(folder, config)
    restored.restore(checkpoint, 1)
    torch.testing.assert_close(dict(restored.weights()), dict(learner.weights()), atol=0, rtol=0)

    export(run, 1, tmp_path / "out", merge=True)
    for out in [tmp_path / "out"] + [checkpoint] * (not rank):
        exported = AutoModelForImageTextToText.from_pretrained(out, attn_implementation="eager")
        assert_same_policy(learner, prompts, exported, AutoProcessor.from_pretrained(out))


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", SEEING)
def test_an_engine_sees_what_the_learner_does_through_an_update(request, tmp_path, family, engine):
    write_seeing(family, tmp_path)
    config = settings(tmp_path, f"rollout.engine={engine}")
    if (family, engine) == ("Gemma 3", "vllm"):  # it would attend causally within an image
        with pytest.raises(ModelError, match="CPU build cannot attend to its images"):
            require_supported(tmp_path, config)
        return
    if engine == "vllm":
        request.getfixturevalue("forked_vllm")
    learner, prompts = Learner(tmp_path, config), prompts_of(tmp_path, config)

    async def train():
        with closing(make_engine(tmp_path, [0], config, blank=True)) as sampler:
            await sampler.load(buckets(learner))
            replies = await sample(sampler, prompts)
            assert gap(learner, prompts, replies) < ROUNDING
            update(learner, prompts * 2, replies)
            assert gap(learner, prompts, replies) > 0.1
            await sampler.load(buckets(learner))
            assert gap(learner, prompts, await sample(sampler, prompts)) < ROUNDING

    asyncio.run(train())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    write_seeing("SmolVLM", folder)
    return folder


def test_all_readings_and_passes_of_a_round_encode_an_image_once_and_credit_sees_it(folder, monkeypatch):
    monkeypatch.setattr(vision, "KEPT_BYTES", 0)
    config = settings(folder, "algorithm.kl=0.1", "learner.epochs=3", "learner.microbatch_tokens=200")
    learner, made = Learner(folder, config), episode(len(CHATS))
    made.steps[:] = [
        step.changed(prompt=each) for step, each in zip(made.steps, prompts_of(folder, config), strict=True)
    ]
    episodes = learner.resampled([made])
    hidden = learner.read(episodes)["hidden"]
    assert np.abs(hidden[0] - hidden[1]).max() > 1e-3
    learner.train(episodes, np.ones(len(CHATS)))
    assert learner.policy.tower.encodings == 3
    learner.read(episodes)
    assert learner.policy.tower.encodings == 6  # the round's end freed them


def test_a_placeholder_that_is_typed_or_sampled_stands_for_no_image(folder):
    chat = Chat.load(folder)
    placeholder = chat.processor.placeholder
    sampled = {"role": "assistant", "content": "", "ids": np.array([placeholder, 0], np.int32)}
    prompt = MessageEncoder(chat).encode([asked("<image>", CAT), sampled, asked("", DOG)])
    inside = [int((prompt.ids[span.start : span.end] == placeholder).sum()) for span in prompt.images]
    assert ([span.image for span in prompt.images], inside) == ([CAT, DOG], [20, 20])
    assert (prompt.ids == placeholder).sum() == 41


def test_the_processors_options_apply_and_are_exported(folder, tmp_path):
    config = settings(folder, "model.processor.do_image_splitting=false")
    learner, prompts = Learner(folder, config), prompts_of(folder, config)
    assert [span.end - span.start for span in prompts[3].images] == [4, 4]
    learner.policy.save_merged(tmp_path)
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert_same_policy(learner, prompts, exported, AutoProcessor.from_pretrained(tmp_path))


def test_wrong_options_of_the_processor_are_refused(folder):
    with pytest.raises(ConfigError, match=r"model.processor.do_image_split is no option.*do_image_splitting"):
        Chat.load(folder, settings(folder, "model.processor={do_image_split: false}"))
    with pytest.raises(ConfigError, match=r"(?s)model.processor: .*do_image_splitting.*expected bool"):
        Chat.load(folder, settings(folder, "model.processor.do_image_splitting=never"))
    config = settings(folder, "model.processor={image_seq_len: 5, do_image_splitting: false}")
    with pytest.raises(ModelError, match="5 tokens in the prompt, and 4 from the vision tower"):
        Learner(folder, config).logprobs([Row(prompts_of(folder, config)[0], REPLY)])


def test_a_model_or_a_template_that_would_drop_an_image_is_refused(folder, tmp_path):
    write_model("Qwen3", tmp_path)
    with pytest.raises(ModelError, match=r"has an image, and model\.name takes none: it is a qwen3 model"):
        prompts_of(tmp_path, settings(tmp_path))
    with pytest.raises(ModelError, match=r"takes none: model\.vision is false"):
        prompts_of(folder, settings(folder, "model.vision=false"))
    chat = Chat.load(folder)
    chat.tokenizer.chat_template = chat.tokenizer.chat_template.replace("<image>", "")
    with pytest.raises(ModelError, match="leaves images out"):
        MessageEncoder(chat).encode(CHATS[0])


def test_a_teacher_sees_the_students_images_with_a_tower_of_its_own(folder, tmp_path):
    write_seeing("SmolVLM", tmp_path)
    config = settings(folder, "algorithm.name=distill", f"teacher.name={tmp_path}")
    learner, made = Learner(folder, config), episode(len(CHATS))
    made.steps[:] = [
        step.changed(prompt=each) for step, each in zip(made.steps, prompts_of(folder, config), strict=True)
    ]
    readings = learner.read(learner.resampled([made]))
    assert np.concatenate(readings["teacher"]) == pytest.approx(np.concatenate(readings["policy"]), abs=ROUNDING)


@pytest.mark.slow
def test_a_run_with_images_and_a_teacher_resumes_as_if_unbroken_and_exports(folder, tmp_path):
    settings = [f"model.name={folder}", f"teacher.name={folder}", "env.name=benchmarks/pixels.py", "env.max_steps=3"]
    settings += ["env.context=conversation", "env.reply=text", "rollout={tasks: 2, group_size: 2, constrained: true}"]
    settings += ["warmstart={steps: 2, episodes: 2, mistakes: 1}", "eval.every=0", "learner.lr=1e-2", "run.ray=false"]
    for name, rounds in ("whole", 2), ("broken", 1), ("broken", 2):
        own = [f"run.dir={tmp_path / name}", f"run.rounds={rounds}", "run.resume=true", "wandb.mode=offline"]
        command("train", "agent", *settings, *own)
    for name in ("whole", "broken"):
        command("export", tmp_path / name, tmp_path / f"{name}-out")
    whole, broken = (
        AutoModelForImageTextToText.from_pretrained(tmp_path / f"{name}-out") for name in ("whole", "broken")
    )
    torch.testing.assert_close(whole.state_dict(), broken.state_dict(), atol=0, rtol=0)
    start = AutoModelForImageTextToText.from_pretrained(folder)
    torch.testing.assert_close(whole.model.vision_model.state_dict(), start.model.vision_model.state_dict())
    assert not whole.lm_head.weight.equal(start.lm_head.weight)
    assert any((tmp_path / "whole/wandb").glob("*/files/media/images/*.png"))
