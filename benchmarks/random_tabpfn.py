"""TabPFN v2's architecture with random weights. It costs the time and memory of the real one, and needs no download."""

from pathlib import Path

import torch
from tabpfn.architectures import tabpfn_v2

V2 = {"emsize": 192, "nlayers": 12, "nhead": 6, "max_num_classes": 0, "num_buckets": 5000}


def write_random_v2(folder: Path) -> Path:
    """Write a file for `estimator.checkpoint` into the folder, and return its path."""
    weights = tabpfn_v2.get_architecture(tabpfn_v2.parse_config(V2)[0]).state_dict()
    weights = {name: 0.05 * torch.randn_like(weight) for name, weight in weights.items()}
    weights |= {"criterion.borders": torch.linspace(-3, 3, 5001), "criterion.losses_per_bucket": torch.zeros(5000)}
    torch.save({"state_dict": weights, "config": V2}, file := folder / "v2.ckpt")
    return file
