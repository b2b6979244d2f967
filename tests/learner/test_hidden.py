"""The hidden states that the learner reads for the estimator."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from learner.update import Learner
from t2spo_ray.types import steps_of
from tests.helpers import small


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], ["model.packing=false"], ["learner.lora.rank=2"], ["algorithm.kl=0.1"]], ids=str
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
    assert learner.read(played).hidden == pytest.approx(np.concatenate([each.mean(1) for each in expected]), abs=1e-4)
    assert learner.policy.model.config.num_hidden_layers == layers
