"""The warm start: supervised fine-tuning (SFT) on demonstrations, before RL."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch

from actors.rollout.demonstrations import Demonstration, demonstrations
from actors.rollout.limits import require_prompt_fits
from envs import EnvSpec
from learner.batching import Row
from learner.model import TrainableModel
from learner.ranks import Ranks
from learner.supervised import fine_tune
from learner.tiny import tiny_model, tiny_tokenizer
from t2spo_ray.config import TINY, Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.modeling.messages import MessageEncoder
from t2spo_ray.modeling.policy import load_policy
from t2spo_ray.modeling.vision import load_tower
from t2spo_ray.types import Needs

logger = logging.getLogger(__name__)


def warm_start(
    env_spec: EnvSpec, config: Config, out: AbstractContextManager[Path], device: str = "cpu"
) -> Iterator[float]:
    """Yield the loss of each step, and then write the policy, as a Hugging Face model, where `out` says."""
    examples = demonstrations(env_spec, config)
    torch.manual_seed(config.run.seed)
    tower = None
    if config.model.name == TINY:
        chat = _tiny_chat(examples, config)
        model = tiny_model(chat.tokenizer, config.model.tiny).to(device)
        settings = with_settings(config, {"learner.lora.rank": 0})  # random weights need more than adapters
    else:
        folder = fetch_policy(config.model).folder
        chat = Chat.load(folder, config)
        model = load_policy(folder, device, trust=config.model.trust_remote_code)
        tower = load_tower(folder, config.model, device)
        settings = config

    encoder = MessageEncoder(chat)
    is_passed_whole = any(env.reply == "text" for env in config.env.members().values())
    rows = []
    for example in examples:
        if config.rollout.constrained:  # the only ids that the mask allows
            reply = [*chat.encode_reply(example.reply["content"])]
        else:
            reply = encoder.encode_reply(example.reply, bare=is_passed_whole)
        rows.append(Row(encoder.encode(example.messages, example.tools), np.array(reply, np.int32)))
    rows = _fitting(rows, examples, config)
    trainable = TrainableModel(model, settings, Ranks(device), Needs(), tower)
    yield from fine_tune(trainable, rows, config)
    with out as folder:
        trainable.save_merged(folder)
        chat.tokenizer.save_pretrained(folder)


def _fitting(rows: list[Row], examples: list[Demonstration], config: Config) -> list[Row]:
    """The rows whose prompts are within the limit. More than `rollout.max_set_aside` that are not stop the run."""
    long = [at for at, row in enumerate(rows) if len(row.prompt) > config.rollout.prompt_tokens]
    if len(long) > config.rollout.max_set_aside * len(rows):
        require_prompt_fits(len(rows[long[0]].prompt), examples[long[0]].task, config)
    if long:
        reason = "%d demonstrated steps are left out as over rollout.max_prompt_tokens, the first on %s"
        logger.warning(reason, len(long), examples[long[0]].task)
    return [row for row in rows if len(row.prompt) <= config.rollout.prompt_tokens]


def _tiny_chat(examples: list[Demonstration], config: Config) -> Chat:
    """A tokenizer that has the examples' words, with a chat template if they need one."""
    template = config.model.chat_template or ("hermes" if config.env.is_chat or config.warmstart.data else None)

    def made_from(texts: Iterable[str]) -> Chat:
        return Chat(tiny_tokenizer(texts)).with_template(template, config.env.template_args)

    if not template:
        return made_from(
            message["content"] for example in examples for message in (example.messages[-1], example.reply)
        )
    render = made_from([]).render
    return made_from(render(example.messages, example.tools) + example.reply["content"] for example in examples)
