"""The manual's table of config keys. `python -m scripts.config_keys` writes it to docs/configuration.md."""

import json
from operator import attrgetter
from pathlib import Path

from t2spo_ray.config import Config, Resources
from t2spo_ray.config.parsing import fields

HEADING = "## Keys\n"


def with_keys(page: str) -> str:
    """The page, with its table of keys generated from the schema."""
    lines = [
        "",
        "From [the types](../t2spo_ray/config). `estimator` and `learner` have `rollout`'s first four keys too.",
        "",
    ]
    lines += ["| key | default | meaning |", "|---|---|---|"]
    for key, field in fields(Config).items():
        if key.startswith(("estimator.", "learner.")) and key.partition(".")[2] in Resources.model_fields:
            continue
        default = json.dumps(attrgetter(key)(Config()), separators=(",", ":")).replace('"', "")
        lines.append(f"| `{key}` | `{default}` | {' '.join(str(field.description).split())} |")
    return page.partition(HEADING)[0] + HEADING + "\n".join(lines) + "\n"


if __name__ == "__main__":
    file = Path("docs/configuration.md")
    file.write_text(with_keys(file.read_text(encoding="utf-8")), encoding="utf-8")
