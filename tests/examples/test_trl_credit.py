import pytest
import torch

from envs import Observation
from learner.tiny import tiny_model
from t2spo_ray import make_algorithm
from t2spo_ray.config import TinyConfig
from tests.chats import chat

trl = pytest.importorskip("trl", reason="TRL is not installed")


class Coins:
    """Up to three steps, each rewarded for a reply of even length."""

    def tasks(self, split):
        return ["a", "b"]

    def reset(self, task):
        self.at = 0
        return Observation(f"hello {task}")

    def step(self, action):
        self.at, even = self.at + 1, len(action) % 2 == 0
        return Observation(
            f"there {self.at}", reward=even / 3, done=self.at == 3 or not even, success=self.at == 3 and even
        )


@pytest.mark.slow
def test_trl_trains_each_reply_on_its_steps_advantage(tmp_path):
    from examples.trl_credit import StepCreditTrainer

    class Watched(StepCreditTrainer):
        def _compute_loss(self, model, inputs):
            for advantages, mask in zip(
                inputs["advantages"], inputs["tool_mask"] * inputs["completion_mask"], strict=True
            ):
                trained.append(advantages[: len(mask)][mask.bool()].unique_consecutive().tolist())
            return super()._compute_loss(model, inputs)

    def advantages(batch):
        given.extend(found := ours(batch))
        return found

    torch.manual_seed(0)
    tokenizer, algorithm, trained, given = chat().tokenizer, make_algorithm("graph"), [], []
    for part in (tokenizer, start := tiny_model(tokenizer, TinyConfig(layers=1, heads=1))):
        part.save_pretrained(tmp_path)
    ours, algorithm.advantages = algorithm.advantages, advantages
    sizes = {"num_generations": 8, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    plain = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "gradient_checkpointing": False,
    }
    config = trl.GRPOConfig(
        tmp_path / "out", max_steps=2, max_completion_length=3, learning_rate=1e-3, **sizes, **plain
    )
    (trainer := Watched(str(tmp_path), Coins(), config, algorithm)).train()

    assert sorted(trained) == sorted(torch.tensor(each).float().unique_consecutive().tolist() for each in given)
    assert max(map(len, trained)) > 1
    assert not torch.equal(trainer.model.lm_head.weight, start.lm_head.weight)
