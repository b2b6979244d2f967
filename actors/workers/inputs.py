"""Files that the config names by path. A node that lacks one copies it from the driver's node, once."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from envs.data.folders import build_once, cache_for, home
from t2spo_ray.config import GENERATED, TINY, Config
from t2spo_ray.config.loading import with_settings
from t2spo_ray.method.estimator.checkpoint import NAMED

CHUNK = 16 << 20

Pieces = list[tuple[str, bytes]]


@dataclass(frozen=True)
class Inputs:
    """The paths that a config names, and the Ray node that has them."""

    node: str
    paths: dict[str, Path]
    """By config key, as they are on the driver's node."""

    @classmethod
    def of(cls, config: Config) -> "Inputs":
        """The inputs of a config, as the driver sees them. Ray must be connected."""
        import ray

        named = {
            "env.data": config.env.data,
            "model.name": config.model.name,
            "estimator.encoder": config.estimator.encoder,
            "estimator.checkpoint": config.estimator.checkpoint,
            "algorithm.name": config.algorithm.name.rpartition(":")[0],
        }
        paths = {
            key: Path(name).expanduser().absolute()
            for key, name in named.items()
            if name and name not in (GENERATED, TINY, *NAMED)
        }
        return cls(ray.get_runtime_context().get_node_id(), {key: path for key, path in paths.items() if path.exists()})

    def localize(self, config: Config, *keys: str) -> Config:
        """The config, with these keys naming files on this node."""
        found = {key: str(self._fetch(self.paths[key])) for key in keys if key in self.paths}
        if "algorithm.name" in found:
            found["algorithm.name"] += ":" + config.algorithm.name.rpartition(":")[2]
        return with_settings(config, found)

    def _fetch(self, path: Path) -> Path:
        if os.access(path, os.R_OK):
            return path
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=False)}
        name = _get(ray.remote(_cache_name).options(**there).remote(path))
        reader = ray.remote(_read).options(**there, _generator_backpressure_num_objects=4)
        return build_once(home() / "cache" / name, lambda out: _write(out, map(_get, reader.remote(path)))) / path.name


def _get(reference: Any) -> Any:
    """The value behind a Ray reference. In an async actor `ray.get` warns, though nothing else is running yet."""
    return reference.future().result()


def _files(path: Path) -> list[Path]:
    found = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    return [path] if path.is_file() else sorted(filter(Path.is_file, found))


def _cache_name(path: Path) -> str:
    return cache_for("copy", [path, *_files(path)]).name


def _read(path: Path) -> Iterator[Pieces]:
    pieces: Pieces = []
    size = 0
    for file in _files(path):
        with file.open("rb") as source:
            for content in (b"",) if not file.stat().st_size else iter(partial(source.read, CHUNK), b""):
                pieces.append((str(file.relative_to(path.parent)), content))
                if (size := size + len(content)) >= CHUNK:
                    yield pieces
                    pieces, size = [], 0
    yield pieces


def _write(out: Path, batches: Iterator[Pieces]) -> None:
    for pieces in batches:
        for name, content in pieces:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with (out / name).open("ab") as target:
                target.write(content)
