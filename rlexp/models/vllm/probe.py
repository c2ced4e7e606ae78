"""Asks another Python about its vLLM."""

import os
import re
from contextlib import suppress
from functools import cache

from rlexp.core.errors import shorten
from rlexp.runtime.programs import ProgramFailed, run

OLDEST = (0, 32)
NEWEST = (0, 36)
SECONDS = 300
QUIET = {"VLLM_NO_USAGE_STATS": "1"}


@cache
def obstacle(python: str) -> str | None:
    """Why this Python cannot serve, or None."""
    try:
        version = _run(python, "import vllm; from vllm import SamplingParams; print(vllm.__version__)").split()[-1]
    except ProgramFailed as failure:
        last_line = failure.output.rpartition("\n")[2]
        return f"{python} cannot import it ({shorten(last_line)})" if failure.status else shorten(str(failure))
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        return f"its version is {version}"
    return None


def has_package(python: str, name: str) -> bool:
    with suppress(ProgramFailed):
        return bool(_run(python, f"from importlib.metadata import version; print(version({name!r}))"))
    return False


def engine_options(python: str) -> list[str]:
    """Empty if they cannot be listed here. The server itself then refuses a wrong one."""
    with suppress(ProgramFailed):
        found = _run(python, "from vllm import AsyncEngineArgs; print(*AsyncEngineArgs.__dataclass_fields__)")
        return found.splitlines()[-1].split()
    return []


def _run(python: str, code: str) -> str:
    return run([python, "-P", "-c", code], SECONDS, env=os.environ | QUIET)
