"""The learner's part of a checkpoint. All ranks make these calls. All of them write, and only the main rank reads."""

from contextlib import nullcontext

from learner.update import Learner
from t2spo_ray.runs.store import Store


def save_learner(learner: Learner, store: Store, checkpoint: str, base: str | None = None) -> None:
    """Write the policy, the critic and their optimizers. `base` is the model that a LoRA adapter names."""
    learner.policy.save(store, checkpoint, base)
    if learner.critic:
        learner.critic.save(store, f"{checkpoint}/critic")
    for name, optimizer in learner.optimizers.items():
        optimizer.save(store, f"{checkpoint}/{name}")
    learner.ranks.wait_for_all()


def restore_learner(learner: Learner, store: Store, checkpoint: str, version: int) -> None:
    """Read what `save_learner` wrote after round `version`, with any number of ranks."""
    main = store if learner.ranks.is_main else None
    with main.reading(checkpoint, without=[*learner.optimizers, "memory"]) if main else nullcontext() as folder:
        learner.policy.restore(folder)
        if learner.critic:
            learner.critic.restore(folder and folder / "critic")
    for name, optimizer in learner.optimizers.items():
        optimizer.restore(main, f"{checkpoint}/{name}")
    learner.version = version
