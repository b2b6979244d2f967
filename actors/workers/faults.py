"""Tells the faults that a run recovers from apart from those that end it."""

from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError


def root_cause(error: BaseException) -> BaseException:
    """The error that was raised inside an actor, without Ray's wrapping."""
    return error.cause if isinstance(error, RayTaskError) else error


def is_loss(error: BaseException) -> bool:
    """Whether a process or a node went away, as opposed to our code raising."""
    return isinstance(root_cause(error), (RayActorError, ObjectLostError, OutOfMemoryError))


def summarize(error: BaseException) -> str:
    """An error in one line. Ray gives the reason for an actor's death last."""
    lines = str(root_cause(error)).strip().splitlines() or [""]
    return (
        f"{type(root_cause(error)).__name__}: {lines[-1 if isinstance(root_cause(error), RayActorError) else 0][:300]}"
    )
