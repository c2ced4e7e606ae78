"""The kinds of failure that rlexp explains without a traceback."""

import difflib
import os
import shlex
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MOST_LISTED = 80


class UserError(Exception):
    """The config or input is wrong. The message gives the cause, the place and the fix. Exit status 2."""


class NoSolution(UserError):
    """A task has no reference solution to play."""


class Fault(Exception):
    """The infrastructure failed. It never becomes a reward. Exit status 1 if it ends the run."""


class Unavailable(Fault):
    """Another model or the retriever failed. The episode has no reward, and the fate `unavailable`."""


class Fatal(Fault):
    """A fault that no later episode could escape, such as a dead sampler. It ends the run."""


class Misconfigured(Fatal, UserError):
    """A user's mistake that shows only in an episode, such as a wrong key. It ends the run, with exit status 2."""


class Crashed(Exception):
    """An agent failed on the model's output. After a model call that is a graded outcome; before one, an error."""


class Failed(Exception):
    """Any other exception of an agent in another process, in words."""


def follows_from_output(error: BaseException) -> bool:
    """Whether it is of a kind that code raises on a reply that it cannot use, or on a model that never ends."""
    if isinstance(error, ExceptionGroup):
        return all(map(follows_from_output, error.exceptions))
    if isinstance(error.__cause__, StopIteration):  # a coroutine wraps it
        return True
    reading = (
        Crashed, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, SyntaxError,
        StopIteration, RecursionError,
    )  # fmt: skip
    of_frameworks = ("ModelBehaviorError", "MaxTurnsExceeded", "LengthFinishReasonError", "UnexpectedModelBehavior")
    return not isinstance(error, OSError) and (isinstance(error, reading) or type(error).__name__ in of_frameworks)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Says where a user's mistake is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def describe(error: BaseException) -> str:
    if isinstance(error, UserError | Fault | Crashed | Failed):
        return str(error)
    return f"{type(error).__name__}: {error}{_users_line(error)}"


def _users_line(error: BaseException) -> str:
    """Where the error last passed through code that is neither a library's nor ours."""
    not_theirs = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__), "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(not_theirs) and "-packages" not in frame.filename:
            return f" ({frame.filename}, line {frame.lineno})"
    return ""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, sorted(known), n=1, cutoff=cutoff)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with all of them when none is near."""
    names = sorted(known)
    if near := nearest(word, names):
        return f"Did you mean {near}?"
    if len(names) > MOST_LISTED:
        return f"None of the {len(names)} choices has a name like it."
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def how_to_resume(folder: os.PathLike[str]) -> str:
    return f"To continue: rlexp {shlex.quote(f'resume={folder}')}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def shorten(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: str, keep: str = "\n\t") -> str:
    """Control characters are spelt out, so that a model's text cannot move the cursor or fake a row."""
    return "".join(letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text)


def disk_is_full(error: BaseException | None) -> bool:
    """By its words, as SQLite, torch and safetensors each raise a kind of their own."""
    words = "No space left on device", "Disk quota exceeded", "disk is full"
    while error and not any(one in str(error) for one in words):
        error = error.__context__
    return error is not None
