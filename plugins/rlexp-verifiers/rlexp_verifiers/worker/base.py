"""What the server needs of each generation of the library."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from rlexp_verifiers.shared import Json
from rlexp_verifiers.worker import nltk_data

# The gateway's codes for a request that the episode's own length has made impossible.
LIMITS = ("episode_limit", "context_length_exceeded")
Note = Callable[[str], None]


class Failure(Exception):
    """Its words are enough for the user."""


class Adapter:
    splits: Mapping[str, Sequence[Any]]
    # Whether a reward may depend on the other rollouts of its group.
    grouped = False
    # Whether a rollout must know its place in its group before it starts.
    seated = False
    # Whether a rollout is one reply to the task's own prompt.
    single_turn = False

    def describe(self, task: Any) -> Json:
        """Its `prompt`, its `answer`, and a `mark` of all that it holds but its position."""
        raise NotImplementedError

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        yield

    async def rollout(self, task: Any, url: str, seat: Json | None) -> Any:
        """Returns what `score` needs. It raises for a failure, but not for what the model caused."""
        raise NotImplementedError

    async def score(self, rollouts: list[Any]) -> Sequence[Json | None]:
        """None for one that a limit ended and that the library cannot score."""
        raise NotImplementedError

    async def free(self, rollout: Any) -> None:
        pass


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__


def is_limit(error: BaseException) -> bool:
    return any(getattr(cause, "code", None) in LIMITS for cause in causes(error))


def in_words(error: BaseException) -> str:
    """The library wraps errors, often in ones with no text."""
    if isinstance(error, Failure):
        return str(error)
    if any(map(nltk_data.is_missing, causes(error))):
        return "It needs NLTK's data. Run: rlexp install wordle"
    return ", from ".join(f"{type(cause).__name__}: {cause}".removesuffix(": ") for cause in causes(error))
