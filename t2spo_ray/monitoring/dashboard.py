"""The layout of a run's metrics, as a saved wandb workspace."""

import wandb
from wandb_workspaces import workspaces
from wandb_workspaces.reports import v2 as panels

from t2spo_ray.config import WandbConfig
from t2spo_ray.errors import ConfigError
from t2spo_ray.monitoring.notes import NOTES
from t2spo_ray.monitoring.wandb_log import has_key

PHASES = ("rollout", "read", "credit", "update", "broadcast", "checkpoint", "eval")
LAYOUT: dict[str, dict[str, list[str] | str]] = {
    "Outcome": {
        "Score": ["eval/score", "train/score"],
        "Success": ["eval/success", "train/success"],
        "Held-out success by task type": "^eval/success_",
        "Training success by task type": "^train/success_",
        "Held-out score by task type": "^eval/score_",
        "Share of groups that tie": ["train/tied_groups"],
        "Steps in an episode": ["eval/episode_steps", "train/episode_steps"],
    },
    "Credit": {
        "Share of steps credited": ["credit/share"],
        "Why the rest got none": [f"credit/{note}" for note in NOTES if note != "clipped"],
        "Share clipped": ["credit/clipped"],
        "Size beside the outcome advantage": ["credit/mean_abs", "policy/outcome_mean_abs"],
    },
    "Estimator": {
        "Error on new successes, in steps": [
            "estimator/error",
            "estimator/error_step_only",
            "estimator/error_constant",
        ],
        "Skill and gate": ["estimator/skill", "estimator/gate"],
        "Predicted values: correlation and trust": ["estimator/correlation", "estimator/trust"],
        "Steps that left the features unchanged": ["estimator/indistinct"],
        "History rows": ["estimator/history_rows"],
        "History age, in rounds": ["estimator/history_age"],
    },
    "Policy": {
        "KL to the reference": ["policy/kl"],
        "KL to the teacher": ["teacher/kl", "teacher/kl_first_step", "teacher/kl_later_steps"],
        "The teacher's weight": ["teacher/weight"],
        "Entropy": ["policy/entropy"],
        "Clip share": ["policy/clip_share"],
        "Sampler gap, in nats": ["policy/sampler_gap", "policy/sampler_gap_max"],
        "Malformed, inadmissible and cut-off replies": ["train/malformed", "train/inadmissible", "train/reply_cut"],
    },
    "System": {
        "Seconds by phase": [f"time/{phase}" for phase in PHASES],
        "Tokens a second": ["system/sampled_tokens_per_second", "system/trained_tokens_per_second"],
        "Errors and faults": ["train/errors", "train/set_aside", "eval/errors", "eval/set_aside"],
        "Rollout workers": ["system/workers"],
        "Staleness, in rounds": ["system/staleness"],
    },
}
"""By section and title: the keys of a plot, or a pattern for them."""


def workspace(entity: str, project: str) -> workspaces.Workspace:
    """The workspace for `LAYOUT`, not yet saved."""

    def plot(title: str, keys: list[str] | str) -> panels.LinePlot:
        return panels.LinePlot(title=title, x="Step", **{"metric_regex" if isinstance(keys, str) else "y": keys})

    shown = {name: [plot(*each) for each in plots.items()] for name, plots in LAYOUT.items()}
    shown["Episodes"] = [panels.WeavePanelSummaryTable(table_name="episodes")]
    sections = [workspaces.Section(name=name, panels=each, is_open=True) for name, each in shown.items()]
    return workspaces.Workspace(entity=entity, project=project, name="T2SPO", sections=sections)


def save_workspace(config: WandbConfig) -> str:
    """Save the workspace in the config's wandb project, and return its URL."""
    if not has_key():
        raise ConfigError("a workspace is saved in your wandb account, and there is no key. Set WANDB_API_KEY")
    try:
        return workspace(config.entity or wandb.Api().default_entity, config.project).save().url
    except Exception as error:
        raise ConfigError(
            f"wandb did not save the workspace: {error}\nCheck wandb.entity and wandb.project; a project exists once "
            "a run has logged to it"
        ) from error
