"""The terminal: a line for each round, under which a bar moves if anyone is watching."""

from collections.abc import Iterable, Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from t2spo_ray.config import Config
from t2spo_ray.method.estimator.checkpoint import estimator_in_words
from t2spo_ray.method.registry import algorithm_needs, resolved
from t2spo_ray.monitoring.metrics import outcome
from t2spo_ray.text import loggable
from t2spo_ray.types import Metrics

COLUMNS = {
    "round": ("round", "d"),
    "train/score": ("score", ".3f"),
    "train/success": ("success", ".0%"),
    "train/tied_groups": ("tied groups", ".0%"),
    "train/malformed": ("malformed", ".0%"),
    "train/reply_cut": ("cut off", ".0%"),
    "teacher/kl": ("teacher KL", ".3f"),
    "time/round": ("seconds", ".1f"),
    "left": ("time left", ""),
}
"""By metric: its heading and its format."""
MIN_WIDTH = 7


class Terminal:
    """A run's output. Text is never read as markup."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)
        columns = TextColumn("{task.description:14}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("starting", total=None)
        self._headings = ""
        """Those of the rounds' table, while its rows are the last thing printed."""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, text: str) -> None:
        self._headings = ""
        self._console.print(loggable(text))

    def warn(self, text: str) -> None:
        self._headings = ""
        self._console.print(f"warning: {loggable(text)}", style="yellow")

    def describe(self, config: Config, env: Mapping[str, object], tasks: int, held_out: int, wandb_mode: str) -> None:
        """Print what the run trains, on what, and how."""
        workers = " to ".join(map(str, dict.fromkeys(config.rollout.worker_range)))
        self.say(f"policy: {config.model.name}, on {workers} x {config.rollout.engine} engine")
        self.say(f"learner: {config.learner.ranks} x rank, sending weights by {config.transfer}")
        self.say(f"environment: {config.env.name} ({', '.join(f'{key}: {value}' for key, value in env.items())})")
        self.say(f"tasks: {tasks} to train on and {held_out} held out")
        self.say(f"algorithm: {config.algorithm.name}")
        if config.teacher.name:
            self.say(f"teacher: {config.teacher.name}, with weight {config.teacher.weight:g}")
        if algorithm_needs(config).estimator:
            self.say(f"estimator: {estimator_in_words(resolved(config).estimator)}")
        self.say(f"wandb: {wandb_mode}")

    def resuming(self, round: int, changes: Mapping[str, tuple[object, object]]) -> None:
        """Print where a resumed run starts, and the settings that changed."""
        self.say(f"resuming after round {round}")
        for key, (old, new) in changes.items():
            self.say(f"changed: {key} from {old} to {new}")

    def begin(self, phase: str, total: int) -> None:
        """Reset the progress bar."""
        self._bar.reset(self._task, description=phase, total=total)

    def phase(self, name: str) -> None:
        """Label the progress bar with the round's present phase."""
        self._bar.update(self._task, description=name)

    def warm_start(self, losses: Iterable[float], steps: int) -> None:
        """Consume the warm start's losses, and print their mean five times along the way."""
        self.begin("warm start", steps)
        recent = []
        for step, loss in enumerate(losses, 1):
            recent.append(loss)
            self._bar.advance(self._task)
            if step == steps or len(recent) >= steps / 5:
                self.say(f"warm start {step}/{steps}  loss {sum(recent) / len(recent):.3f}")
                recent = []

    def round(self, round: int, metrics: Metrics, left: str) -> None:
        """Print a round's row, under headings unless it follows a row with the same; and a line for its evaluation."""
        if "train/score" in metrics:
            values = metrics | {"round": round, "left": left}
            cells = {title: format(values[key], form) for key, (title, form) in COLUMNS.items() if key in values}
            headings = "  ".join(title.rjust(MIN_WIDTH) for title in cells)
            if headings != self._headings:
                self.say(headings)
            row = "  ".join(cell.rjust(max(MIN_WIDTH, len(title))) for title, cell in cells.items())
            self.say(row + _faults(metrics, "train"))
            self._headings = headings
        if "eval/score" in metrics:
            self.say(f"round {round}, held-out: {outcome(metrics, 'eval')}{_faults(metrics, 'eval')}")
        self._bar.update(self._task, completed=round)


def _faults(metrics: Metrics, phase: str) -> str:
    keys = (f"{phase}/errors", f"{phase}/set_aside")
    return "".join(f"  {key} {metrics[key]:.0f}" for key in keys if metrics.get(key))
