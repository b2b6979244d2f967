"""Gives examples/verl_credit.py a batch as verl's agent loop stores one. It needs verl on the path, and starts Ray."""

import sys
from importlib.resources import files

import numpy as np
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_dir
from transfer_queue import KVBatchMeta
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from examples.verl_credit import ALGORITHM, StepCreditTrainer
from t2spo_ray import Trajectory, make_algorithm
from tests.chats import chat

WORDS = chat()
EPISODES = [  # the replies with the results between them, the reward, and whether each reply has a row of its own
    (["add", "the sum", "answer"], 1.0, False),
    (["add", "the sum", "think", "what", "hello"], 0.0, False),
    (["hello there"], 0.25, False),
    (["add", "the sum", "think"], 0.0, True),
]


def row(prompt, texts, reward):
    parts = [WORDS.encode_text(text) for text in texts]
    output = AgentLoopOutput(
        prompt_ids=WORDS.encode_text(prompt),
        response_ids=[token for part in parts for token in part],
        response_mask=[1 - at % 2 for at, part in enumerate(parts) for _ in part],
        reward_score=reward,
        metrics={},
    ).as_dict()
    kept = {name: output[name] for name in ("prompts", "responses", "response_mask", "rm_scores")}
    return kept | {"uid": "task", "loss_mask": output["response_mask"]}


def main(folder):
    trajectories = [
        Trajectory(
            "what is",
            ["what is", *texts[1::2], ""],
            texts[::2],
            "success" if reward == 1 else "failure",
            rewards=[0] * (len(texts) // 2) + [reward],
        )
        for texts, reward, _ in EPISODES
    ]
    rows = {"pad_0_0": row("hello", ["add"], 0.0) | {"uid": "pad"}}
    expected = {"pad_0_0": [0.0] * len(WORDS.encode_text("add"))}
    algorithm = make_algorithm(ALGORITHM)
    algorithm.seed(trajectories * 40)
    by_step = algorithm.advantages(trajectories)
    for member, ((texts, reward, apart), advantages) in enumerate(zip(EPISODES, by_step, strict=True)):
        tokens = [
            [0 if at % 2 else advantages[at // 2]] * len(WORDS.encode_text(text)) for at, text in enumerate(texts)
        ]
        if apart:
            for index, (prompt, reply) in enumerate(zip(["what is", *texts[1::2]], texts[::2], strict=True)):
                rows[f"task_{member}_{index}"] = row(prompt, [reply], reward)
                expected[f"task_{member}_{index}"] = tokens[2 * index]
        else:
            rows[f"task_{member}_0"] = row("what is", texts, reward)
            expected[f"task_{member}_0"] = np.concatenate(tokens)

    with initialize_config_dir(str(files("verl.trainer.config")), version_base=None):
        config = compose("ppo_trainer", ["algorithm.adv_estimator=grpo", f"trainer.default_local_dir={folder}"])
    config.transfer_queue.backend.SimpleStorage.num_data_storage_units = 1
    ray.init("local", num_cpus=4, include_dashboard=False)
    tq.init(config.transfer_queue)
    keys = [*rows][::-1]
    tags = [{"status": "success", "is_padding": key.startswith("pad")} for key in keys]
    tq.kv_batch_put(keys, "train", list_of_dict_to_tensordict([rows[key] for key in keys]), tags)
    trainer = StepCreditTrainer(config)
    trainer.algorithm.seed(trajectories * 40)
    trainer.tokenizer = WORDS.tokenizer
    batch = trainer._compute_advantage(KVBatchMeta(keys=keys, tags=tags, partition_id="train"), {})
    found = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=["advantages"])["advantages"]
    for key, advantages in zip(batch.keys, found.unbind(), strict=True):
        torch.testing.assert_close(advantages, torch.tensor(expected[key]).float())
    assert len({*by_step[1].tolist()}) > 1, "the steps of one episode must differ, or GRPO would pass"
    tq.close()


if __name__ == "__main__":
    main(sys.argv[1])
