"""Trains the runs of a grid, a few at a time. All its state is in their folders, so it can be started again."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from actors.backends.stopping import StopSignal
from actors.driver.jobs import TrainingJob
from actors.driver.launch import choose_folder
from actors.driver.preflight import load_needs
from t2spo_ray.config.loading import with_settings
from t2spo_ray.errors import ConfigError, T2spoError
from t2spo_ray.monitoring.metrics import outcome
from t2spo_ray.runs.arms import is_incidental
from t2spo_ray.runs.folder import WARMSTART, RunFolder
from t2spo_ray.runs.resume import changed_settings, with_saved_revisions
from t2spo_ray.runs.warmstarts import warm_start_settings
from t2spo_ray.studies.grid import Point

POLL_SECONDS = 1.0
LINES_OF_A_FAILURE = 8


@dataclass(eq=False)
class _Run:
    point: Point
    folder: RunFolder
    warm_start: dict[str, object] | None
    """The settings of its warm start, if it has one."""
    job: TrainingJob | None = None
    shown: int = -1
    """The last round whose evaluation was printed."""

    @property
    def is_finished(self) -> bool:
        rounds = self.point.config.run.rounds
        return self.folder.latest().round == rounds and any(line["round"] == rounds for line in self.folder.metrics())


@dataclass
class Sweep:
    """The runs of `points`, each in a folder under `root`."""

    recipe: str
    points: Sequence[Point]
    root: RunFolder
    start: Callable[[Sequence[str]], TrainingJob]
    """Starts `t2spo train` with these arguments."""
    jobs: int
    say: Callable[[str], None]
    _runs: list[_Run] = field(default_factory=list)
    _failed: list[_Run] = field(default_factory=list)
    _done: int = 0

    def run(self) -> list[RunFolder]:
        """Train every run that is not finished, and return their folders. One that fails stops no other."""
        self._runs = [*map(self._checked, self.points)]
        waiting = [run for run in self._runs if not run.is_finished]
        self._done = len(self._runs) - len(waiting)
        self.say(f"{len(self._runs)} runs in {self.root}; {self._done} are finished")
        stop = StopSignal()
        with stop.listening(self.say):
            try:
                while waiting or self._running:
                    stop.raise_if_requested()
                    waiting = [run for run in waiting if not self._try_to_start(run)]
                    time.sleep(POLL_SECONDS)
                    for run in self._running:
                        self._watch(run)
            finally:
                self._stop_all()
        if self._failed:
            names = ", ".join(run.point.name for run in self._failed)
            raise T2spoError(
                f"these runs failed: {names}. Their output is in {self.root}/logs. The same command goes on"
            )
        return [run.folder for run in self._runs]

    @property
    def _running(self) -> list[_Run]:
        return [run for run in self._runs if run.job]

    def _checked(self, point: Point) -> _Run:
        """A point's run. What is already in its folder must have its settings, or an arm would mix two."""
        config = with_settings(point.config, {"run.dir": f"{self.root}/{point.name}", "run.resume": True})
        load_needs(config)  # which refuses a fault now, and not when that run's turn comes
        _, folder = choose_folder(config)
        saved = folder.config()
        if saved and not folder.leftovers():
            # Every key counts here, set or not, since a run that is added to the sweep gets today's defaults.
            config = with_saved_revisions(config, saved)
            accepted = [*config.run.accept_changes, *([] if config.env.data else ["env.data"])]  # a run fills that in
            if config.warmstart.data and not config.warmstart.steps:
                accepted.append("warmstart.steps")
            if not config.eval.split and config.env.has_validation and saved.eval.split == "valid":
                accepted.append("eval.split")
            if not config.rollout.max_prompt_tokens:
                accepted.append("rollout.max_prompt_tokens")
            for key in changed_settings(config, saved):
                if not is_incidental(key) and key not in accepted:
                    raise ConfigError(f"{folder} was trained with another {key}. Set that, or choose another run.dir")
        is_warm = config.warmstart.steps or config.warmstart.data
        return _Run(point, folder, warm_start_settings(point.config) if is_warm else None)

    def _try_to_start(self, run: _Run) -> bool:
        """Start a run if it can be. Returns whether it needs no more starting."""
        if len(self._running) >= self.jobs:
            return False
        if run.folder.manifest() and run.folder.store.in_use():  # its job outlived an earlier sweep
            return False
        if run.is_finished:
            self._done += 1
            return True
        arguments = [self.recipe, *run.point.overrides, f"run.dir={run.folder}", "run.resume=true"]
        if run.warm_start and not run.folder.progress(WARMSTART):
            alike = [other for other in self._runs if other.warm_start == run.warm_start]
            if source := next((other for other in alike if other.folder.progress(WARMSTART)), None):
                arguments.append(f"run.warmstart_from={source.folder}")
            elif any(other.job for other in alike):
                return False
        run.job = self.start(arguments)
        self._tell(run, "started")
        return True

    def _watch(self, run: _Run) -> None:
        assert run.job
        succeeded = run.job.succeeded()
        for line in run.folder.metrics():
            if "eval/score" in line and line["round"] > run.shown:
                run.shown = int(line["round"])
                rounds = run.point.config.run.rounds
                faults = int(line.get("eval/set_aside", 0) + line.get("eval/errors", 0))
                beside = f", with {faults} errors or faults" if faults else ""
                self._tell(run, f"round {run.shown} of {rounds}, held-out: {outcome(line, 'eval')}{beside}")
        if succeeded is None:
            return
        output = self._end(run)
        if succeeded:
            self._done += 1
            self._tell(run, "finished")
        else:
            self._failed.append(run)
            self._tell(run, "\n    ".join(["failed:", *output.splitlines()[-LINES_OF_A_FAILURE:]]))

    def _end(self, run: _Run) -> str:
        """Keep the output of a job that has ended, and return it."""
        assert run.job
        output = run.job.output()
        run.job = None
        log = f"logs/{run.point.name}.log"
        self.root.store.write(log, (self.root.store.read(log) or b"") + output.encode())
        return output

    def _stop_all(self) -> None:
        for run in self._running:
            assert run.job
            run.job.stop()
        for run in self._running:
            while run.job and run.job.succeeded() is None:
                time.sleep(POLL_SECONDS)
            self._end(run)
            self._tell(run, "stopped. The same command goes on")

    def _tell(self, run: _Run, news: str) -> None:
        self.say(f"[{self._done}/{len(self._runs)}] {run.point.name}: {news}")
