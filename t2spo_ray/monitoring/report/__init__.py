"""`t2spo report`: one HTML file with learning curves, and episodes with their credit."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.report.data import describe
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import NOTES

REPORT = "report.html"
TEXT_BUDGET = 12_000_000
"""Characters of episodes in a page, over all its runs. A browser reads that much in a fraction of a second."""


def write_report(locations: Sequence[str], out: Path | None = None) -> str:
    """Write the report of these runs, and return its path or URL."""
    runs = [RunFolder(location) for location in locations]
    names = [run.name for run in runs]
    described = [
        describe(run, run.name if names.count(run.name) == 1 else str(run), TEXT_BUDGET // len(runs)) for run in runs
    ]
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("page.html").render(title=", ".join(names), data={"runs": described, "notes": NOTES})
    if out is None:
        runs[0].store.write(REPORT, page.encode())
        return f"{runs[0]}/{REPORT}"
    try:
        out.expanduser().write_bytes(page.encode())
    except OSError as error:
        raise ConfigError(f"--out: cannot write {out}: {error.strerror}") from error
    return str(out)
