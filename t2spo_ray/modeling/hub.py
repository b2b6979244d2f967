"""Fetches models from the Hugging Face hub or a folder, and says which setting to change when that fails."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from t2spo_ray.config import EstimatorConfig, ModelConfig
from t2spo_ray.errors import ModelError

WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
UNWANTED = ["onnx/*", "openvino/*", "original/*"]


@dataclass(frozen=True)
class Fetched:
    """A model's folder on this machine."""

    folder: Path
    revision: str | None
    """The hub's commit; None for a folder of the user's."""
    parts: tuple["Fetched", ...] = ()
    """If it was merged here: its base and its LoRA adapter."""

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file of weights, by name. For a merge they are its parts', since rounding can differ."""
        if self.parts:
            return {f"{at}/{name}": each for at, part in enumerate(self.parts) for name, each in part.hashes().items()}
        return {path.name: sha256(path) for path in sorted(self.folder.glob("*.safetensors"))}


def sha256(path: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch_policy(config: ModelConfig) -> Fetched:
    """The folder of `model.name`, downloaded if need be."""
    return fetch_folder("model.name", config.name, config.revision, code=config.trust_remote_code)


def fetch_encoder(config: EstimatorConfig) -> Fetched:
    """The folder of `estimator.encoder`, downloaded if need be."""
    return _as_stored("estimator.encoder", config.encoder, config.encoder_revision)


def fetch_file(key: str, repo: str, file: str, revision: str) -> Path:
    """The path of one file from the hub. `key` is the setting that an error names."""
    with _downloading(key, f"{repo}/{file}"):
        return Path(hub.hf_hub_download(repo, file, revision=revision))


@contextmanager
def loading(key: str, path: Path | str) -> Iterator[None]:
    """A context that turns any error into a `ModelError` naming the setting `key` and the file.

    It catches everything, since each library has its own errors for a model that it cannot read.
    """
    try:
        yield
    except Exception as error:
        remedy = f"If it is damaged, delete it and fetch it again; if it is another kind of model, change {key}"
        if "trust_remote_code" in str(error):
            remedy = "If you trust the model's code, set model.trust_remote_code=true"
        elif key == "run.dir":
            remedy = "If that checkpoint is damaged, move it away to go on from the one before"
        raise ModelError(f"{key}: cannot load {path}: {error}\n{remedy}") from error


def fetch_folder(key: str, name: str, revision: str | None, *, code: bool = False) -> Fetched:
    """The folder of a whole model, downloaded if need be. `key` is the setting that an error names."""
    found = _as_stored(key, name, revision, code=code)
    if (found.folder / "config.json").is_file() or not (found.folder / "adapter_config.json").is_file():
        return found
    from t2spo_ray.modeling.adapters import as_whole_model

    return as_whole_model(key, found, trust=code)


def _as_stored(key: str, name: str, revision: str | None, *, code: bool = False) -> Fetched:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Fetched(folder, None)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelError(f"{key}: there is no folder {folder}. Give a model's folder, or its hub name as OWNER/MODEL")
    with _downloading(key, name):
        wanted = WANTED + ["*.py"] * code
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=UNWANTED))
    return Fetched(folder, folder.name)


@contextmanager
def _downloading(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{key}: cannot download {name} from the Hugging Face hub: {cause}\nCheck the name, the network and, "
            f"for a gated model, HF_TOKEN; or download it elsewhere and set {key} to its path"
        ) from error
