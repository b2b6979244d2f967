"""Worker processes that run the real `alfworld` package, shared by all environments of a process.

The package is not thread-safe, overwrites `sys.argv`, and never frees the planner library that each of its
environments copies to disk. So it runs in workers, one request at a time, and a worker keeps each
environment in a numbered slot for the next episode to reuse. The package also keeps some memory for every
game that it has loaded, so a worker retires after a fixed number of them.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any

from envs.protocol import Observation
from t2spo_ray.errors import DataError, TransientError


class WorkerError(TransientError):
    """A worker died or failed, and the episode is lost. The next `reset` gets a working one."""


class Worker:
    """One process, spoken to in lines of JSON."""

    def __init__(self) -> None:
        self.busy_slots: set[int] = set()
        self.games = 0
        self._lock = threading.Lock()
        # -P keeps this folder's modules from shadowing those that the package imports.
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"ALFWORLD_DATA": tempfile.gettempdir()},  # or the package would make a folder for it
            start_new_session=True,  # Spared by signals to our group, since a checkpoint may still need it.
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def call(self, **request: Any) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        with self._lock:
            try:
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
                return json.loads(self.process.stdout.readline())
            except (OSError, ValueError) as error:
                self.stop()
                raise WorkerError(
                    f"The ALFWorld worker {self.process.pid} died with exit status {self.process.returncode}."
                ) from error
            except BaseException:
                self.stop()  # Interrupted: the next caller would read this request's reply.
                raise

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


class RemoteEpisode:
    """One play of a game, holding a worker's slot until it is closed or collected."""

    def __init__(self, worker: Worker, slot: int, document: dict[str, str], origin: str) -> None:
        self._worker = worker
        self._slot = slot
        self.close = weakref.finalize(self, worker.busy_slots.discard, slot)
        try:
            reply = worker.call(slot=slot, game=document)
            if "bad_game" in reply:
                raise DataError(
                    f"The alfworld package cannot load {origin}: {reply['bad_game']}. "
                    "Download the game again, or remove its trial folder."
                )
            self._intro = Observation(_checked(reply)["text"], reply["actions"])
        except BaseException:
            self.close()
            raise

    def intro(self) -> Observation:
        return self._intro

    def step(self, action: str) -> Observation:
        reply = _checked(self._worker.call(slot=self._slot, action=action))
        won = reply["won"]
        return Observation(reply["text"], reply["actions"], reward=float(won), done=won, success=won)


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    if "error" in reply:
        raise WorkerError(f"The alfworld package failed:\n{reply['error']}")
    return reply


class Pool:
    """A pool of worker processes.

    Up to `size` workers, started as concurrent episodes need them and replaced when they die or retire.

    A retired worker takes no new episodes, but stays beside its replacement until its last one is closed.
    """

    def __init__(self, size: int, games_per_worker: int = 200) -> None:
        self.workers: list[Worker] = []
        self._size = size
        self._games_per_worker = games_per_worker
        self._lock = threading.Lock()

    def start(self, document: dict[str, str], origin: str) -> RemoteEpisode:
        with self._lock:
            worker = self._least_busy()
            slot = next(slot for slot in itertools.count() if slot not in worker.busy_slots)
            worker.busy_slots.add(slot)
            worker.games += 1
        return RemoteEpisode(worker, slot, document, origin)

    def _least_busy(self) -> Worker:
        active = []
        for worker in list(self.workers):
            if worker.alive and worker.games < self._games_per_worker:
                active.append(worker)
            elif not worker.alive or not worker.busy_slots:
                self.workers.remove(worker)
                worker.stop()
        if len(active) < self._size and all(worker.busy_slots for worker in active):
            self.workers.append(Worker())
            return self.workers[-1]
        return min(active, key=lambda worker: len(worker.busy_slots))


shared_pool = cache(Pool)
"""This process's pool of a size."""
os.register_at_fork(after_in_child=shared_pool.cache_clear)  # A forked child must not speak to its parent's workers.
