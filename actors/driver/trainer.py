"""The training loop."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

from actors.backends.protocol import Backend, Future, StateLost
from actors.backends.stopping import Stopped, StopSignal
from actors.rollout.splits import Splits
from t2spo_ray.config import Config
from t2spo_ray.errors import StorageError, T2spoError
from t2spo_ray.monitoring.forecast import bottleneck
from t2spo_ray.monitoring.metrics import throughput
from t2spo_ray.monitoring.terminal import Terminal
from t2spo_ray.monitoring.tracker import Tracker
from t2spo_ray.runs.folder import Progress, RunFolder, result
from t2spo_ray.runs.schedule import Lookahead, Sampler, evaluation_round
from t2spo_ray.types import Metrics


@dataclass
class Trainer:
    """Runs the rounds of a job on a backend: rollout, scoring, update, and at intervals evaluation and a checkpoint."""

    backend: Backend
    splits: Splits
    config: Config
    folder: RunFolder
    tracker: Tracker
    terminal: Terminal
    wandb_id: str
    stop: StopSignal = field(default_factory=StopSignal)
    trained: Progress = Progress()  # noqa: RUF009
    """The last round whose update is done."""
    saved: int = 0
    """The round of the last checkpoint."""
    _sampler: Sampler = field(init=False)
    _lookahead: Lookahead = field(init=False)
    _rollouts: dict[int, Future] = field(default_factory=dict)
    """By round, the rollouts that have been started and not yet trained on."""

    def run(self) -> None:
        """Train to the last round, going back to the last checkpoint whenever the learner or the memory is lost."""
        try:
            self._run_with_recoveries()
        except Stopped:
            self.terminal.say(f"stopped after round {self.saved}. To go on: run.resume=true, with the same run.dir")
            raise

    def _run_with_recoveries(self) -> None:
        furthest = setbacks = 0
        while True:
            try:
                return self._run_from_checkpoint()
            except StateLost as lost:
                if self.stop.requested:
                    self.terminal.warn(f"round {self.trained.round} could not be saved: {lost}")
                    self.stop.raise_if_requested()
                setbacks = 1 if self.trained.round > furthest else setbacks + 1
                furthest = max(furthest, self.trained.round)
                if setbacks > self.config.run.recoveries:
                    raise T2spoError(
                        f"{lost}\nThe run has gone back run.recoveries={self.config.run.recoveries} times without "
                        f"getting past round {furthest}. Remove the cause, then go on with run.resume=true"
                    ) from lost
                self.terminal.warn(f"{lost}\nGoing back to round {self.saved}")

    def _run_from_checkpoint(self) -> None:
        self.trained = self.folder.latest()
        self.saved = start = self.trained.round
        logged = self.tracker.rewind(start)
        self._sampler = Sampler(self.splits.by_env, self.config, start, deepcopy(self.trained.sampler))
        self._lookahead = Lookahead(self.config.rollout.staleness)
        self._rollouts.clear()
        self.backend.restore(start)
        self.backend.broadcast(start)
        self.backend.probe()
        try:
            if not logged:  # as in a new run, whose round 0 is the evaluation before any update
                self._evaluate_and_log(start, self.trained.metrics)
            for round in range(start + 1, self.config.run.rounds + 1):
                if self.folder.is_out_of_patience(patience := self.config.eval.patience):
                    self._checkpoint()
                    self.terminal.say(f"stopped early: no new best in eval.patience={patience} evaluations")
                    break
                self._evaluate_and_log(round, self._train_round(round))
                if round == start + 1 < self.config.run.rounds:
                    self.terminal.say(bottleneck(self.tracker.times, self.backend.tool_share()))
        except Stopped:
            self._checkpoint()
            raise
        except (StateLost, StorageError):
            raise
        except (Exception, SystemExit):
            self._save_after_error()
            raise

    def _train_round(self, round: int) -> Metrics:
        """Run one round of the method, and return its metrics."""
        backend = self.backend
        metrics: Metrics = {}
        phase = partial(self.tracker.phase, metrics=metrics)
        with phase("rollout"):
            episodes, as_drawn = self._refilled(self._finish(self._rollout(round)))
        if round == 1 and not self.config.eval.every:
            self._show(episodes)
        with phase("read"):
            readings = backend.read(episodes)
        with phase("credit"):
            batch, summary = backend.credit(round, episodes, readings)
            self.tracker.episodes = summary.sample
        with phase("update"):
            # Off-policy steps cannot show an engine mismatch, so compare engine and learner here.
            if self.config.rollout.staleness:
                backend.probe()
            metrics |= summary.metrics | as_drawn | backend.update(batch)
            self._sampler.observe(summary.solved)
            self.trained = Progress(round, metrics, self.wandb_id, deepcopy(self._sampler.state))
        with phase("broadcast"):
            backend.broadcast(round)
        metrics["system/workers"] = backend.workers
        metrics |= throughput(metrics, overlapped=self.config.rollout.staleness > 0)
        if self._is_due(round, self.config.run.checkpoint_every):
            with phase("checkpoint"):
                self._checkpoint()
        return metrics

    def _refilled(self, episodes: Future) -> tuple[Future, Metrics]:
        """The episodes, with new groups for those that tie; and the metrics of the round as it was first drawn."""
        metrics: Metrics = {}
        for attempt in range(self.config.rollout.refills):
            ties = self.backend.ties(episodes)
            metrics = metrics or ties.metrics | {"train/refilled_groups": 0}
            if not ties.groups:
                break
            metrics["train/refilled_groups"] += len(ties.groups)
            assignments = self._sampler.refill(ties.groups, ties.solved, attempt)
            episodes = self._finish(self.backend.start(assignments), episodes)
        return episodes, metrics

    def _show(self, episodes: Future) -> None:
        if self.config.run.episode_chars:
            self.terminal.say(self.backend.transcript(episodes))

    def _finish(self, rollout: Future, earlier: Future = None) -> Future:
        """A rollout's episodes, unless the run is to stop: the signal may have ended programs that they relied on."""
        episodes = self.backend.finish(rollout, earlier)
        self.stop.raise_if_requested()
        return episodes

    def _rollout(self, round: int) -> Future:
        """The round's rollout. Those of some later rounds are started too, `rollout.staleness` at most.

        Rounds are trained on in their order, so a slow task is never dropped, and no step gets older than that.
        """
        played = [self.backend.is_played(rollout) for rollout in self._rollouts.values()]
        last = min(round + self._lookahead.next(played), self.config.run.rounds)
        for ahead in range(round, last + 1):
            if ahead not in self._rollouts:
                self._rollouts[ahead] = self.backend.start(self._sampler.assignments(ahead))
        return self._rollouts.pop(round)

    def _evaluate_and_log(self, round: int, metrics: Metrics) -> None:
        if self._is_due(round, self.config.eval.every):
            with self.tracker.phase("eval", metrics):
                rollout = self.backend.start(evaluation_round(self.splits.held_out, round, self.config))
                episodes = self._finish(rollout)
                metrics |= self.backend.record_evaluation(round, episodes)
                self._show(episodes)
                if round < self.config.run.rounds and not self.config.rollout.staleness:
                    # Empty the prefix caches. With the evaluation's entries in them, the next round would round
                    # differently than after a resume.
                    self.backend.broadcast(round)
            is_best = all(result(metrics) > each for each in self.folder.results().values())
            if is_best and self.config.run.save_best and round > self.saved:
                with self.tracker.phase("checkpoint", metrics):
                    self._checkpoint()
        self.tracker.log(round, metrics)
        if round == self.saved and "eval/score" in metrics and self.config.run.keep_checkpoints:
            self.folder.prune(self.config.run.keep_checkpoints)  # this one may now be the best

    def _save_after_error(self) -> None:
        """Save the last whole round. If that fails too, the first error is still the one to report."""
        round = self.trained.round
        if round <= self.saved:
            return
        try:
            if self.backend.undo_after(round):
                self._checkpoint(prune=False)  # the weights may be what caused the error
                self.terminal.say(f"saved round {round}. To go on: run.resume=true, with the same run.dir")
            else:
                self.terminal.warn(
                    f"round {round} cannot be saved, since the next update had begun to change its weights"
                )
        except Exception as error:
            self.terminal.warn(f"round {round} could not be saved: {error}")

    def _checkpoint(self, *, prune: bool = True) -> None:
        round = self.trained.round
        if round > self.saved:
            with self.folder.new_checkpoint(self.folder.checkpoint(round), self.trained) as draft:
                self.backend.save(draft)
            self.saved = round
            if prune and self.config.run.keep_checkpoints:
                self.folder.prune(self.config.run.keep_checkpoints)

    def _is_due(self, round: int, every: int) -> bool:
        return bool(every) and (round % every == 0 or round == self.config.run.rounds)
