"""`t2spo report`: one HTML file with learning curves, and episodes with the reasons for their advantages."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.notes import NOTES
from t2spo_ray.monitoring.report.data import describe, is_evaluation
from t2spo_ray.monitoring.report.encoding import packed
from t2spo_ray.runs.arms import arm_names
from t2spo_ray.runs.folder import RunFolder

PAGE = Path(__file__).with_name("page")
REPORT = "report.html"
TEXT_BUDGET = 60_000_000
"""Characters of episodes in a page, over all its runs and before compression."""


def write_report(locations: Sequence[str], out: Path | None = None, rounds: Sequence[int] = ()) -> str:
    """Write the report of these runs, and return its path or URL.

    It has as many episodes as fit, or with `rounds` all the episodes of those rounds, whatever their size.
    """
    runs = [*{str(run): run for run in map(RunFolder, locations)}.values()]
    names = [run.name for run in runs]
    if missing := {*rounds}.difference(*(run.played(phase) for run in runs for phase in ("train", "eval"))):
        raise ConfigError(f"--round: there are no episodes of round {min(missing)} in {', '.join(names)}")
    trained = [run for run in runs if not is_evaluation(run)]
    arms = dict(zip(trained, arm_names(trained), strict=True))
    described = []
    for run in runs:
        name = run.name if names.count(run.name) == 1 else str(run)
        described.append(describe(run, TEXT_BUDGET // len(runs), rounds) | {"name": name, "arm": arms.get(run, name)})
    templates = Environment(loader=FileSystemLoader(PAGE), autoescape=True)
    data = packed({"runs": described, "notes": NOTES | {"tied": "the algorithm gave 0"}})
    dagre = (PAGE / "dagre.min.js").read_text(encoding="utf-8")  # not included, since Jinja would read its braces
    template = templates.get_template("page.html")
    page = template.render(title=", ".join(names), data=data, dagre=dagre).encode(errors="replace")
    if out is None:
        runs[0].store.write(REPORT, page)
        return f"{runs[0]}/{REPORT}"
    try:
        out.expanduser().write_bytes(page)
    except OSError as error:
        raise ConfigError(f"--out: cannot write {out}: {error.strerror}") from error
    return str(out)
