"""Runs the benchmark's parts in child processes, so that a CUDA error, an OOM or a hang costs only one of them."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait

import torch

EXIT_SECONDS = 10
"""How long a process that has nothing left to do may take to exit."""


class CheckFailed(Exception):
    """A wrong result. Unlike any other error, it leaves the process fit for the next part."""


@dataclass(frozen=True)
class Part:
    """A measurement or a check, which yields the lines of its report."""

    name: str
    run: Callable[[], Iterator[str]]


def run_side_by_side(queues: Sequence[Sequence[Part]], limit: float) -> list[str]:
    """Run each queue's parts in order, with a process for each queue, and return the names of those that failed.

    A part fails if it takes over `limit` seconds.
    """
    workers = [_Worker(parts, limit) for parts in queues if parts]
    try:
        while busy := [worker for worker in workers if worker.waiting]:
            wait([worker.outcomes for worker in busy], timeout=1)
            for worker in busy:
                worker.poll()
    finally:
        for worker in workers:
            worker.stop()
    return [name for worker in workers for name in worker.failed]


class _Worker:
    """A queue of parts, and the process that runs them. A CUDA error is permanent in a process, so it is replaced."""

    def __init__(self, parts: Sequence[Part], limit: float) -> None:
        self.waiting = [*parts]
        self.failed: list[str] = []
        self._limit = limit
        self._deadline = 0.0
        self._start()

    def poll(self) -> None:
        """Take note if the first waiting part has ended or is overdue."""
        if self.outcomes.poll():
            try:
                error, fatal = self.outcomes.recv()
            except EOFError:
                self._process.join(EXIT_SECONDS)
                error, fatal = f"its process died with exit code {self._process.exitcode}", True
        elif time.monotonic() > self._deadline:
            error, fatal = f"stopped after {self._limit:.0f} s; --limit allows more", True
        else:
            return
        part = self.waiting.pop(0)
        self._deadline = time.monotonic() + self._limit
        if error:
            self.failed.append(part.name)
            _show(part, f"FAILED: {error}")
        if fatal:
            self.stop()
            if self.waiting:
                self._start()
        elif not self.waiting:
            self._process.join(EXIT_SECONDS)

    def stop(self) -> None:
        """End the process, which frees its GPU memory."""
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = get_context("spawn")
        self.outcomes, sending = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(self.waiting, sending))
        self._process.start()
        sending.close()
        self._deadline = time.monotonic() + self._limit


def _work(parts: list[Part], outcomes: Connection) -> None:
    """Run the parts, and send for each its error, if any, and whether that ends this process."""
    for part in parts:
        failure = ""
        try:
            try:
                for line in part.run():
                    _show(part, line)
            except CheckFailed as error:
                failure = str(error)
            gc.collect()
            torch.cuda.empty_cache()
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            outcomes.send((f"{type(error).__name__}: {first_line}", True))
            return
        outcomes.send((failure, False))


def _show(part: Part, line: str) -> None:
    print(f"{part.name}: {line}\n", end="", flush=True)  # one write, since other processes print too
