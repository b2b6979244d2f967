"""The `learner` and `warmstart` sections."""

from typing import Literal

from pydantic import Field

from t2spo_ray.config.base import Resources, Section


class LoraConfig(Section):
    """LoRA adapters."""

    rank: int = Field(0, ge=0)
    """The rank of adapters on all linear layers but the head. With 0 every weight is trained."""
    alpha: float = Field(32.0, gt=0)
    """Adapters are scaled by `alpha / rank`."""


class LearnerConfig(Resources):
    """The optimizer, and how the update is batched and sharded."""

    ranks: int = Field(1, ge=1)
    """Processes that the weights, gradients and optimizer are sharded over. `cpus` and `gpus` are for each."""
    lr: float = Field(1e-6, gt=0)
    """AdamW's learning rate."""
    warmup_rounds: int = Field(0, ge=0)
    """Rounds over which the rate rises in equal steps to `lr`. A critic's does the same."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate then falls, from round to round. It would reach 0 just after `run.rounds`."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradients are clipped to this norm."""
    minibatch: int = Field(256, ge=1)
    """The most environment steps in one optimizer step."""
    epochs: int = Field(1, ge=1, le=64)
    """Passes over a round's steps, each in a new order."""
    shuffle: Literal["steps", "groups"] = "steps"
    """What is shuffled into mini-batches. With `groups`, more prefixes are shared, and each has fewer tasks."""
    microbatch_tokens: int = Field(8192, ge=1)
    """Tokens in one forward pass. It bounds memory and does not change the gradient."""
    recompute: bool | None = None
    """Gradient checkpointing, which saves memory. Unset: in each pass whose activations would not fit the GPU."""
    compile: bool = False
    """Compile the blocks and the head with `torch.compile`."""
    reshard: bool | None = None
    """With several ranks: gather the weights anew for each pass, to save memory. Unset: if they would not fit."""
    old_logprobs: Literal["learner", "sampler", "auto"] = "learner"
    """Where the old log-probabilities come from. `sampler` saves a forward pass, and lets the engine's rounding into
    the ratio. `auto` is `sampler` in each round whose `policy/sampler_gap` is at most 0.02. With off-policy steps it is
    always `learner`."""
    bucket_mib: int = Field(256, ge=1)
    """The size of the pieces in which weights travel to the engines. A larger tensor travels alone."""
    lora: LoraConfig = LoraConfig()


class WarmstartConfig(Section):
    """Supervised fine-tuning (SFT) before RL: on conversations in a file, or on a script's demonstrations."""

    data: str | None = None
    """Rows with `messages` and any `tools`, in a file or a dataset as in `env.tasks.train`. Unset: a script plays."""
    steps: int = Field(0, ge=0)
    """Optimizer steps before round 0. 0 is no warm start; or with `data`, one pass over it."""
    episodes: int = Field(1000, ge=1)
    """Demonstrations, played on `env.split`."""
    noise: float = Field(0.1, ge=0, lt=1)
    """How often the script takes a random admissible action, to show recovery. Those are not imitated."""
    mistakes: float = Field(0.0, ge=0, le=1)
    """How often the SFT target itself is a random admissible action. It makes a weak teacher; 1 needs no script."""
    batch: int = Field(32, ge=1)
    """Environment steps in one optimizer step."""
    lr: float = Field(1e-5, gt=0)
    """The peak learning rate."""
