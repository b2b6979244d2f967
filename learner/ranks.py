"""The processes that share one learner. Every method is a collective: all ranks call it, in the same order."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from learner.activations import blocks

T = TypeVar("T")


class Ranks:
    """The processes of torch's default process group, or this process alone if there is none."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.is_main = self.rank == 0
        """Whether this is rank 0, which alone reads checkpoints and sends the weights."""

    def shard(self, model: nn.Module, dtype: torch.dtype = torch.float32, *, reshard: bool = True) -> nn.Module:
        """Put a model on the device: with several ranks, a slice of every weight, by FSDP2.

        Weights are gathered in `dtype`, and gradients are reduced in float32. Without `reshard`, gathered weights stay
        until `reshard_now`.
        """
        if self.size == 1:
            return model.to(self.device)
        mesh = init_device_mesh(self.device.type, (self.size,))
        precision = MixedPrecisionPolicy(dtype, torch.float32)
        for module in [*blocks(model), model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard, mp_policy=precision)
        return model

    def sum(self, tensor: Tensor) -> Tensor:
        """The tensor, summed over the ranks in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def wait_for_all(self) -> None:
        """Return once every rank has come this far."""
        self.sum(torch.zeros(1, device=self.device)).item()

    def broadcast(self, value: T) -> T:
        """The main rank's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def shard_like(self, parameter: Tensor, value: Tensor | None) -> Tensor:
        """Rank 0's whole `value`, sliced and placed as the parameter is."""
        value = torch.empty(parameter.shape, device=self.device) if value is None else value.to(self.device, copy=True)
        if not isinstance(parameter, DTensor):
            return value
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=0)


def full_tensor(tensor: Tensor) -> Tensor:
    """A tensor with all its shards gathered, on every rank."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def reshard_now(model: nn.Module) -> None:
    """Free the weights that FSDP2 has gathered, so that the next pass gathers them again."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def reduce_in_next_backward(model: nn.Module, reduce: bool) -> None:
    """Say whether the next backward pass reduces gradients over the ranks, or adds to this rank's whole ones."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(reduce)
        model.set_reshard_after_backward(reduce)
