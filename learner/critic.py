"""PPO's critic: a copy of the policy whose head gives one number, read at the last token of a prompt."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from learner.batching import Row
from learner.loss import value_loss
from learner.model import TrainableModel
from learner.optimizer import Optimizer
from learner.ranks import Ranks
from learner.shards import own_files
from t2spo_ray.config import Config
from t2spo_ray.modeling.hub import loading
from t2spo_ray.modeling.policy import Weights, indices, load_policy
from t2spo_ray.modeling.vision import VisionTower
from t2spo_ray.prompt import Prompt
from t2spo_ray.runs.store import Store
from t2spo_ray.types import Floats, Metrics, Needs


class Critic:
    """The value model and its optimizer."""

    def __init__(self, folder: Path, config: Config, ranks: Ranks, needs: Needs, tower: VisionTower | None) -> None:
        model = load_policy(folder, "cpu", trust=config.model.trust_remote_code)
        head = nn.Linear(model.get_output_embeddings().in_features, 1)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        model.config.tie_word_embeddings = False
        model.set_output_embeddings(head)
        self._clip = config.algorithm.ppo.value_clip
        self._ranks = ranks
        self.value_model = TrainableModel(model, config, ranks, needs, tower, new_head=head)
        settings = config.learner.model_copy(update={"lr": config.algorithm.ppo.critic_lr})
        self.optimizer = Optimizer(self.value_model, settings, ranks)

    @torch.no_grad()
    def values(self, prompts: Sequence[Prompt]) -> Floats:
        """The value of the state that each prompt shows."""
        rows = [*map(Row.of_prompt, prompts)]
        found = torch.zeros(len(prompts), device=self._ranks.device)
        for group, is_real in self.value_model.microbatches(rows, range(len(rows))):
            found[indices(group, found.device)] += self._values(rows, group) * is_real
        return self._ranks.sum(found).double().cpu().numpy()

    def fit(self, prompts: Sequence[Prompt], old: Floats, targets: Floats, minibatches: list[list[int]]) -> Metrics:
        """Make one pass of the clipped value loss over the mini-batches, and return its metrics."""
        rows = [*map(Row.of_prompt, prompts)]
        losses = []
        before, wanted = torch.tensor(np.stack([old, targets]), dtype=torch.float32, device=self._ranks.device)
        for chosen in minibatches:
            total = before.new_zeros(())
            for group, is_real in self.value_model.microbatches(rows, chosen):
                at = indices(group, before.device)
                terms = value_loss(self._values(rows, group), before[at], wanted[at], self._clip)
                share = terms.sum() * is_real / len(chosen)
                (share * self._ranks.size).backward()
                total += share.detach()
            losses.append(self._ranks.sum(total).item())
            self.optimizer.step(losses[-1])
        explained = {"explained_variance": 1 - np.var(targets - old) / np.var(targets)} if np.ptp(targets) else {}
        return {"value_loss": float(np.mean(losses)), "value_mean": old.mean(), **explained}

    def save(self, store: Store, folder: str) -> None:
        """Write the weights into a store's folder."""
        for number, content in own_files(self.value_model.named, self._ranks):
            store.write(f"{folder}/weights-{number:03d}.safetensors", content)

    def restore(self, folder: Path | None) -> None:
        """Read what `save` wrote."""
        saved: Weights = {}
        if folder:
            with loading("run.dir", folder):
                for file in folder.glob("weights*.safetensors"):
                    saved |= safetensors.torch.load_file(file)
                if missing := self.value_model.named.keys() - saved.keys():
                    raise FileNotFoundError(f"no file has {min(missing)}")
        self.value_model.assign(saved)

    def _values(self, rows: list[Row], group: list[int]) -> Tensor:
        inputs = [rows[index].prompt for index in group]
        places = [(number, len(prompt) - 1) for number, prompt in enumerate(inputs)]
        return self.value_model.forward.outputs(self.value_model.model, inputs, places)[:, 0].float()
