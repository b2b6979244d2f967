"""A reply while it is being sampled, shared by both engines."""

from collections.abc import Collection

import numpy as np

from actors.rollout.engines.protocol import Request
from t2spo_ray.modeling.grammar import Matcher
from t2spo_ray.types import Mask, Reply


class PartialReply:
    """The tokens sampled so far, and those that may come next.

    In constrained decoding, a token with no alternative is appended without a forward pass, since its probability is 1.
    """

    def __init__(self, request: Request, stop_ids: Collection[int], max_tokens: int) -> None:
        self.ids: list[int] = []
        self.options: Mask | None = None
        """The tokens that may come next; None for any."""
        self.done = False
        self._logprobs: list[float] = []
        self._allowed: list[Mask] = []
        self._choices = request.choices
        self._matcher = request.grammar and Matcher(request.grammar)
        self._stop_ids = stop_ids
        self._stop = request.stop
        self.max_tokens = min(max_tokens, request.max_tokens or max_tokens)
        self._look_ahead()

    def add(self, token: int, logprob: float) -> None:
        """Append a sampled token, and any that it forces."""
        if self.options:
            self._allowed.append(self.options)
        if self._matcher:
            self._matcher.accept(token)
        if self._choices is None:
            self.done = token in self._stop_ids or len(self.ids) + 1 >= self.max_tokens
            self.done |= bool(self._stop and self._stop([*self.ids, token]))
        else:
            assert self.options and token in self.options
            self._choices = [choice for choice in self._choices if choice[len(self.ids)] == token]
            self.done = any(len(choice) == len(self.ids) + 1 for choice in self._choices)
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._look_ahead()

    def reply(self) -> Reply:
        """The finished reply."""
        return Reply(np.array(self.ids, np.int32), np.array(self._logprobs, np.float32), self._allowed or None)

    def _look_ahead(self) -> None:
        if self._matcher and not self.done:
            self.options = self._matcher.mask()
        if self._choices is not None and not self.done:
            self.options = sorted({choice[len(self.ids)] for choice in self._choices})
            if len(self.options) == 1:
                self.add(self.options[0], 0.0)
