"""Ways to hold fewer activations at once. None changes a gradient by more than rounding."""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from t2spo_ray.config import Config
from t2spo_ray.modeling.packing import ARCHITECTURES


def blocks(model: nn.Module) -> list[nn.Module]:
    """The model's transformer blocks."""
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    """Keep only each block's input, and recompute the rest in the backward pass."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in blocks(model):
        block.training = True  # checkpointing needs this. Its children stay in eval mode, so dropout stays off


def checkpoint_next_pass(model: nn.Module, recompute: bool) -> None:
    """Switch gradient checkpointing on or off, once it has been enabled."""
    for block in blocks(model):
        block.gradient_checkpointing = recompute  # type: ignore[assignment]


def can_recompute_gates(shape: Any, config: Config) -> bool:
    """Whether `recompute_gates` suits a model with this transformers config.

    With LoRA it would repeat the frozen down projection, which runs before the adapter that needs the product.
    """
    return shape.model_type in ARCHITECTURES and not config.learner.lora.rank


def recompute_gates(model: nn.Module) -> None:
    """Selective checkpointing of each gated MLP: keep `gate` and `up`, and recompute `act(gate) * up`."""
    for block in blocks(model):
        mlp = block.get_submodule("mlp")
        mlp.forward = MethodType(_gated_mlp, mlp)  # `torch.compile` would compile again for each `partial`


def _gated_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    def project_down(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    # torch stops recomputing once it has the projection's input, so the projection itself runs once.
    return checkpoint(
        project_down, mlp.gate_proj(hidden), mlp.up_proj(hidden), use_reentrant=False, preserve_rng_state=False
    )
