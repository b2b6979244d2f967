"""Finds a TabPFN checkpoint and verifies it. The `tabpfn` package is never left to download one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from t2spo_ray.config import EstimatorConfig
from t2spo_ray.errors import ConfigError, ModelError
from t2spo_ray.modeling.hub import fetch_file, sha256

KEY = "estimator.checkpoint"
NAMED = {
    "tabpfn-v2": (
        "hf://Prior-Labs/TabPFN-v2-reg@4972a65a1b30806315c6f92499959ffbfc69a673/tabpfn-v2-regressor.ckpt",
        "2ab5a07d5c41dfe6db9aa7ae106fc6de898326c2765be66505a07e2868c10736",
    ),
    "mini-pfn": (
        str(Path(__file__).parent / "mini-pfn-v3.safetensors"),
        "138ecef9f1b2bd8f9f9cc6274bcb1fe20fe2ec9acd648dd6fbfbfc67898160e9",
    ),
}
MAKERS = {
    NAMED["tabpfn-v2"][1]: "Prior Labs",
    NAMED["mini-pfn"][1]: "t2spo-ray (mini-pfn; not a Prior Labs model)",
}
PRIOR_LABS_NOTICE = (
    "under section 10 of Prior Labs' licence, a model that is trained with TabPFN's outputs, and then made available "
    'to others, must have a name that begins with "TabPFN". Whoever passes on TabPFN, or a product that contains it, '
    'must include the licence and show "Built with PriorLabs-TabPFN". Internal tests are exempt only without external '
    "communication: https://huggingface.co/Prior-Labs/TabPFN-v2-reg/blob/main/LICENSE.txt"
)
ON_HUB = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)@(?P<revision>[0-9a-f]{40})/(?P<file>.+)")


@dataclass(frozen=True)
class Checkpoint:
    """A verified TabPFN checkpoint on this machine."""

    path: Path
    revision: str | None
    sha256: str

    @property
    def maker(self) -> str:
        """Who trained it, as far as its hash tells."""
        return MAKERS.get(self.sha256, "unknown")


def fetch_checkpoint(config: EstimatorConfig) -> Checkpoint:
    """The checkpoint that `estimator.checkpoint` names, downloaded if need be and checked against its hash."""
    source, known = NAMED.get(config.checkpoint, (config.checkpoint, None))
    expected = config.sha256 or known
    revision = None
    if source.startswith("hf://"):
        match = ON_HUB.fullmatch(source)
        if not match or not expected:
            raise ConfigError(
                f"{KEY}: pin a hub file as hf://OWNER/REPO@COMMIT/FILE, with the full commit, and set estimator.sha256"
            )
        revision = match["revision"]
        path = fetch_file(KEY, match["repo"], match["file"], revision)
    elif not (path := Path(source).expanduser()).is_file():
        raise ModelError(f"{KEY}: there is no file {path}. Give a checkpoint's path, or one of: {', '.join(NAMED)}")
    actual = sha256(path)
    if expected and actual != expected.lower():
        raise ModelError(
            f"{KEY}: {path} has SHA-256 {actual}, not {expected}. It is damaged or another file: "
            "fetch it again, or correct estimator.sha256"
        )
    return Checkpoint(path, revision, actual)


def describe_estimator(config: EstimatorConfig) -> dict[str, str | None]:
    """The regressor's name, and TabPFN's maker, revision and hash: what to record with a result."""
    if config.name != "tabpfn":
        return {"name": config.name}
    found = fetch_checkpoint(config)
    return {"name": config.checkpoint, "maker": found.maker, "revision": found.revision, "sha256": found.sha256}


def estimator_in_words(config: EstimatorConfig) -> str:
    """A resolved config's features and regressor, with TabPFN's maker."""
    features = {"encoder": config.encoder, "hidden": "words and hidden states", "words": "words"}[config.features]
    found = describe_estimator(config)
    maker = f", by {found['maker']}," if "maker" in found else ""
    return f"{found['name']}{maker} on {features}"


def licence_notice(manifests: Iterable[Mapping[str, Any]]) -> str:
    """What users must know about the licence, if any of these jobs had Prior Labs' checkpoint. Else empty."""
    return PRIOR_LABS_NOTICE * any(each.get("estimator", {}).get("maker") == "Prior Labs" for each in manifests)
