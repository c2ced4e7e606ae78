"""Checks of a Lake project's own proofs: warm workers beside `lean`, and the memory of four workers beside one.

python benchmarks/lean_library.py PROJECT FILE
"""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from rlexp import Episode, Resources, Task
from rlexp.envs.lean import Lean
from rlexp.sandboxes.bubblewrap import Bubblewrap
from rlexp.verifiers.lean.source import read_response
from rlexp.verifiers.lean.toolchain import find_toolchain

PROOFS = 8


async def warm(project: str, file: str, workers: int) -> tuple[list[Task], float, float]:
    """The tasks, the seconds of a check, and the workers' megabytes, with shared pages counted once."""
    env = Lean(project=project, files=[file], holdout=0, workers=workers)
    tasks = list(env.tasks("train"))
    tasks = tasks[:: max(1, len(tasks) // PROOFS)][:PROOFS]
    episodes = [Episode(task=task, response=env.reference(task)) for task in tasks]
    await env.setup(Resources(env=env, sandbox=Bubblewrap()))
    try:
        for episode in episodes:
            await asyncio.gather(*(env.verify(episode) for _ in range(workers)))
        started = time.perf_counter()
        for episode in episodes if workers == 1 else ():
            if not (score := await env.verify(episode)).correct:
                raise SystemExit(f"{episode.task.origin}: {score.reason}")
        seconds = (time.perf_counter() - started) / len(episodes)
        await asyncio.gather(*(env.verify(episodes[0]) for _ in range(workers)))  # any that was replaced starts again
        return tasks, seconds, sum(child.memory_full_info().pss for child in psutil.Process().children(True)) / 1e6
    finally:
        await env.teardown()


def cold(project: str, tasks: list[Task]) -> float:
    """`lean` on each theorem's file, up to the end of its proof."""
    toolchain = find_toolchain(Path(project))
    env = os.environ | {"LEAN_PATH": os.pathsep.join(map(str, toolchain.libraries))}
    started = time.perf_counter()
    for task in tasks:
        theorem = task.answer
        texts = read_response(Lean().reference(task), theorem).sources
        for text in texts:
            source = f"{theorem.module.imports}{theorem.header}{text}\n".encode()
            attempt = time.perf_counter()
            if not subprocess.run([toolchain.lean, "--stdin"], input=source, env=env, capture_output=True).returncode:
                break
            started += time.perf_counter() - attempt  # only the reading that compiles counts
        else:
            raise SystemExit(f"`lean` rejects {task.origin}.")
    return (time.perf_counter() - started) / len(tasks)


if __name__ == "__main__":
    project, file = sys.argv[1:]
    tasks, seconds, one = asyncio.run(warm(project, file, 1))
    four = asyncio.run(warm(project, file, 4))[2]
    slow = cold(project, tasks)
    print(f"cold {slow * 1000:.0f} ms, warm {seconds * 1000:.0f} ms: {slow / seconds:.1f} times faster")
    print(f"one worker {one:.0f} MB, four {four:.0f} MB: {four / one:.2f} times as much")
