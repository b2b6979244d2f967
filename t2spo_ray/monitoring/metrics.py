"""The metrics of a batch of episodes, and the warnings that they can raise."""

from collections import Counter

import numpy as np

from t2spo_ray.config import AlgorithmConfig
from t2spo_ray.method.outcome import differ, episode_returns, groups
from t2spo_ray.monitoring.notes import NOTES
from t2spo_ray.types import Episode, Estimates, Metrics, steps_of

MAX_INADMISSIBLE = 0.5
MAX_MALFORMED = 0.5
MAX_TIED = 0.5
MAX_REPLY_CUT = 0.25
MIN_SKILL_LABELS = 100
MAX_INDISTINCT = 0.95


def outcome_metrics(phase: str, episodes: list[Episode], algorithm: AlgorithmConfig | None = None) -> Metrics:
    """Success, score, lengths and bad replies, under `train/` or `eval/`.

    In an evaluation, an episode that could not be played counts as a failure. In training it is no sample at all.
    """
    played = [episode for episode in episodes if not episode.fault]
    counted = episodes if phase == "eval" else played
    steps = steps_of(played)
    means: dict[str, list[float]] = {
        "score": [episode.score for episode in counted],
        "episode_steps": [len(episode.steps) for episode in played],
        "prompt_tokens": [len(step.prompt) for step in steps],
        "reply_tokens": [len(step.reply.ids) for step in steps],
        "reply_cut": [step.reply_cut for step in steps],
        "malformed": [step.malformed for step in steps],
        "inadmissible": [not step.admissible for step in steps],
        "overflowed": [episode.overflowed for episode in played],
    }
    has_success = all(episode.states_success for episode in counted)
    if has_success:
        means["success"] = [episode.success for episode in counted]
    starts = {(episode.assignment.group, episode.steps[0].observation) for episode in played}
    means["uneven_starts"] = [count > 1 for count in Counter(group for group, _ in starts).values()]
    for episode in counted:
        # In a mix, a type is the environment's name, with a dot and the task's own type if it has one.
        member = episode.task_type.partition(".")[0]
        kinds = [member] * episode.assignment.task.startswith(f"{member}:") + [episode.task_type]
        for kind in dict.fromkeys(filter(None, kinds)):
            if episode.states_success:
                means.setdefault(f"success_{kind}", []).append(episode.success)
            means.setdefault(f"score_{kind}", []).append(episode.score)
    if phase == "eval" and has_success and any(episode.assignment.member for episode in counted):
        solved = {episode.assignment.task for episode in counted if episode.success}
        means["pass_at_k"] = [task in solved for task in {episode.assignment.task for episode in counted}]
    if any(episode.assignment.member for episode in episodes):
        means["tied_groups"] = [*ties(played, algorithm or AlgorithmConfig()).values()]
    for name in sorted({name for episode in played for name in episode.info}):
        means[f"info_{name}"] = [episode.info[name] for episode in played if name in episode.info]
    counts = {
        "episodes": len(counted),
        "set_aside": len(episodes) - len(played),
        "errors": sum(bool(episode.error) for episode in played),
    }
    found = counts | {key: float(np.mean(each)) for key, each in means.items() if each}
    return {f"{phase}/{key}": value for key, value in found.items()}


def ties(episodes: list[Episode], algorithm: AlgorithmConfig) -> dict[int, bool]:
    """For each group that could be played, whether its returns are all equal."""
    played = [episode for episode in episodes if not episode.fault]
    returns = episode_returns(played, algorithm)
    group = groups(played)
    return {int(number): not differ(returns[group == number]) for number in np.unique(group)}


def are_wins_unrewarded(episodes: list[Episode]) -> bool:
    """Whether no success ended with a reward, and successes scored no more than the other episodes."""
    won = [episode for episode in episodes if episode.success]
    others = [episode.score for episode in episodes if not episode.success]
    if not (won and others) or any(episode.steps[-1].reward for episode in won):
        return False
    return bool(np.mean([episode.score for episode in won]) <= np.mean(others))


def outcome(metrics: Metrics, phase: str) -> str:
    """A phase's score in words, and its success if the task states any."""
    success = f", success {metrics[key]:.1%}" if (key := f"{phase}/success") in metrics else ""
    return f"score {metrics[f'{phase}/score']:.3f}{success}"


def credit_metrics(scores: Estimates) -> Metrics:
    """The size of credit, the share of steps that got any, and why the others did not."""
    means = {"mean_abs": np.abs(scores.credit), "share": scores.credit != 0}
    means |= {note: scores.note == note for note in sorted({*NOTES, *scores.note.tolist()} - {""})}
    return {f"credit/{key}": float(each.mean()) for key, each in means.items()}


def throughput(metrics: Metrics, *, overlapped: bool) -> Metrics:
    """Tokens a second, from a training round's counts and times."""
    steps = metrics["train/episodes"] * metrics["train/episode_steps"]
    generated = steps * metrics["train/reply_tokens"]
    read = steps * metrics["train/prompt_tokens"]
    playing = metrics["time/rollout"]
    learning = metrics["time/read"] + metrics["time/update"]
    if overlapped:
        playing = learning = playing + learning + metrics["time/credit"] + metrics["time/broadcast"]
    return {
        "system/sampled_tokens_per_second": generated / playing,
        "system/trained_tokens_per_second": (generated + read) / learning,
    }


def warnings(metrics: Metrics) -> dict[str, str]:
    """Messages for signs that a run is wasting its time, by the metric that shows each."""
    found = {}
    for phase in ("train", "eval"):
        if (share := metrics.get(key := f"{phase}/malformed", 0)) > MAX_MALFORMED:
            found[key] = (
                f"{share:.0%} of replies were malformed ({key}). Read some in `t2spo report`. If they are cut off, "
                "raise rollout.max_reply_tokens. If the model does not know the format, teach that by SFT with "
                "warmstart.data, or set env.reply=text, or for listed actions rollout.constrained=true"
            )
        # A malformed reply is seldom admissible, and its wording is not the cause.
        elif (share := metrics.get(key := f"{phase}/inadmissible", 0)) > MAX_INADMISSIBLE:
            found[key] = (
                f"{share:.0%} of actions were not admissible ({key}). Read the replies in episodes/: the "
                "model may use another wording than the games, such as `put` for `move`. A small model needs "
                "rollout.constrained=true or a warm start"
            )
        if (share := metrics.get(key := f"{phase}/reply_cut", 0)) > MAX_REPLY_CUT:
            found[key] = f"{share:.0%} of replies were cut off ({key}). Raise rollout.max_reply_tokens"
        if (share := metrics.get(key := f"{phase}/tied_groups", 0)) > MAX_TIED:
            found[key] = (
                f"in {share:.0%} of groups all episodes have the same return ({key}), so their outcomes teach nothing. "
                f"{_cure_for_ties(metrics.get(f'{phase}/success'))}. rollout.refills=4 replaces such groups"
            )
        if share := metrics.get(key := f"{phase}/overflowed", 0):
            found[key] = (
                f"{share:.0%} of episodes were cut off as a prompt outgrew rollout.max_prompt_tokens ({key}). "
                "Raise that, or lower env.window"
            )
        if count := metrics.get(key := f"{phase}/set_aside"):
            fate = "count as failures" if phase == "eval" else "are not trained on"
            found[key] = f"{count:.0f} episodes could not be played, and {fate} ({key}). The log names their tasks"
        if count := metrics.get(key := f"{phase}/errors"):
            found[key] = (
                f"{count:.0f} episodes ended in an error after a reply, and count as failures ({key}). The report has "
                "the tracebacks. Raise envs.TransientError for a fault that is not the policy's"
            )
    if share := metrics.get("train/uneven_starts", 0):
        found["train/uneven_starts"] = (
            f"in {share:.0%} of groups the episodes start differently (train/uneven_starts), so luck counts as skill. "
            "The environment's reset must depend on the task alone"
        )
    if metrics.get("train/score_ignored"):
        found["train/score_ignored"] = (
            "episodes earned rewards but none was a success, and algorithm.feedback=success learns from nothing "
            "else. Set env.success_threshold, or use algorithm.feedback=score"
        )
    if metrics.get("train/wins_unrewarded"):
        found["train/wins_unrewarded"] = (
            "successes earn no more than failures, and rewards are learned from as they are given. Give the winning "
            "step a reward, or use algorithm.feedback=success"
        )
    if metrics.get("estimator/skill_labels", 0) >= MIN_SKILL_LABELS and metrics["estimator/skill"] <= 0:
        found["estimator/skill"] = (
            "the estimator predicts recent successes no better than the step index does (estimator/skill), so its "
            "credit may be noise. credit.gate_by=skill holds it back; `t2spo study estimator` compares other features"
        )
    share = metrics.get("estimator/indistinct", 0)
    if share > MAX_INDISTINCT:
        found["estimator/indistinct"] = (
            f"the estimator cannot tell states apart: {share:.0%} of the steps that changed the observation left its "
            "features as they were (estimator/indistinct). Change estimator.features or estimator.state_fields, or "
            "have the environment's Prompter describe the state"
        )
    return found


def _cure_for_ties(success: float | None) -> str:
    if success is None:
        return "Check that the reward can tell replies apart, or raise rollout.temperature or rollout.group_size"
    if success < 0.5:
        return "Most fail: begin with SFT (warmstart.data), give partial rewards, or add easier tasks"
    return "Most succeed: add harder tasks, or set rollout.task_choice=unsolved"
