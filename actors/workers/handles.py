"""Types for Ray's handles and references, with which mypy and an editor can follow a call into an actor."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
S = TypeVar("S")
P = ParamSpec("P")


class Handle(Protocol[A_co]):
    """A Ray actor of the class `A`."""

    def __ray_call__(self, function: Callable[[A_co], object]) -> object: ...


class Ref(Protocol[R_co]):
    """A Ray object reference to an `R`."""

    def __await__(self) -> Generator[Any, None, R_co]: ...


@overload
def remote(actor: Handle[A], method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]) -> Callable[P, Ref[R]]: ...
@overload
def remote(actor: Handle[A], method: Callable[Concatenate[A, P], R]) -> Callable[P, Ref[R]]: ...
def remote(actor: Any, method: Callable[..., Any]) -> Any:
    """The actor's `method.remote`: `remote(memory, MemoryActor.save)(folder)`."""
    return getattr(actor, method.__name__).remote


@overload
def remote_pair(
    actor: Handle[A], method: Callable[Concatenate[A, P], Coroutine[Any, Any, tuple[R, S]]]
) -> Callable[P, tuple[Ref[R], Ref[S]]]: ...
@overload
def remote_pair(
    actor: Handle[A], method: Callable[Concatenate[A, P], tuple[R, S]]
) -> Callable[P, tuple[Ref[R], Ref[S]]]: ...
def remote_pair(actor: Any, method: Callable[..., Any]) -> Any:
    """Like `remote`, with a reference to each half of the result, so that the driver need fetch only one."""
    return getattr(actor, method.__name__).options(num_returns=2).remote


def by_reference(reference: Ref[R]) -> R:
    """A reference as an argument of a remote call. Ray gives the actor its value, which never passes the driver."""
    return cast(R, reference)
