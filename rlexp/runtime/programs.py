"""Other programs of this machine: running one to its end, tying one to our life, and a Python for one."""

import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from rlexp.core.errors import Fault
from rlexp.core.files import cache_folder
from rlexp.core.waiting import call

KILL_SECONDS = 10
# Of a failed program's output, in characters.
TAIL = 3000


class ProgramFailed(Fault):
    """`status` is None if it did not start or ran out of time."""

    def __init__(self, words: str, output: str = "", status: int | None = None) -> None:
        super().__init__(words)
        self.output = output or words
        self.status = status


def run(argv: Sequence[str], seconds: float, *, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Its output. It does not outlive this process."""
    with _started(argv, cwd, env) as child:
        return _output(child, argv, seconds)


async def run_async(argv: Sequence[str], seconds: float, *, env: Mapping[str, str] | None = None) -> str:
    """Cancelling it ends the program."""
    with _started(argv, None, env) as child:
        return await call(_output, child, argv, seconds)


@contextmanager
def _started(argv: Sequence[str], cwd: Path | None, env: Mapping[str, str] | None) -> Iterator[subprocess.Popen[bytes]]:
    if not shutil.which(argv[0]):
        raise ProgramFailed(f"{argv[0]} does not run (there is no such program)")
    pipe = subprocess.PIPE
    theirs, ours = os.pipe()
    with open(theirs, "rb") as stdin, open(ours, "wb"):
        child = subprocess.Popen(
            tied(argv), cwd=cwd, env=env, stdin=stdin, stdout=pipe, stderr=pipe, start_new_session=True
        )
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait(KILL_SECONDS)


def _output(child: subprocess.Popen[bytes], argv: Sequence[str], seconds: float) -> str:
    try:
        out, err = map(os.fsdecode, child.communicate(timeout=seconds))
    except subprocess.TimeoutExpired:
        raise ProgramFailed(f"`{' '.join(argv)}` took more than {seconds:g} s") from None
    if child.returncode:
        output = (err or out).strip()[-TAIL:]
        raise ProgramFailed(f"`{' '.join(argv)}` failed: {output}", output, child.returncode)
    return out


def tied(argv: Sequence[str], grace: float = 0, duplex: bool = False) -> list[str]:
    """A command whose whole process group is killed once its stdin closes, so even `kill -9` leaves no orphan.

    Start it in a session of its own. It then has `grace` seconds to end by itself. With `duplex`, its stdout is a
    socket, from which it also reads. The watcher ignores the signals that a scheduler sends to every process.
    """
    wait = f"left={math.ceil(grace)}; while [ $left -gt 0 ] && kill -0 $$; do sleep 1; left=$((left - 1)); done"
    watcher = f"(trap '' HUP INT TERM USR1 USR2; read _ <&3; {wait}; kill -KILL 0) >/dev/null 2>&1 &"
    source = "<&1" if duplex else "</dev/null"
    return ["/bin/sh", "-c", f'exec 3<&0; {watcher} exec "$@" {source} 3<&-', "sh", *argv]


def python_for(name: str, given: str | None) -> str:
    """The one that the user gave, or else that of `rlexp install NAME`, or else our own."""
    made = cache_folder(f"{name}/bin/python")
    return os.path.expanduser(given or (made if made.exists() else sys.executable))


@asynccontextmanager
async def locked(path: Path, seconds: float) -> AsyncIterator[None]:
    """Across all runs on this machine. The lock ends with its process."""
    from filelock import AsyncFileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = AsyncFileLock(f"{path}.lock", timeout=seconds, run_in_executor=False)
    try:
        await lock.acquire()
    except Timeout:
        raise Fault(f"Another run has held {path}.lock for more than {seconds:g} s.") from None
    try:
        yield
    finally:
        await lock.release()
