"""Terminal-Bench's own task folders, in real Apptainer. docs/tasks/harbor.md says what the two variables name."""

import os
import shutil
from pathlib import Path

import pytest

from rlexp import Episode, Fault, Resources, UserError
from rlexp.integrations.harbor.env import Harbor
from rlexp.sandboxes import snapshots
from rlexp.sandboxes.apptainer import Apptainer

FOLDER = os.environ.get("RLEXP_TEST_TERMINAL_BENCH")
TASKS = sorted(file.parent for file in Path(FOLDER).glob("*/task.toml")) if FOLDER else []


async def rewards(path):
    env = Harbor(path=str(path), image=os.environ.get("RLEXP_TEST_IMAGE"))
    sandbox = Apptainer(warm=0)
    await env.setup(Resources(env=env, sandbox=sandbox))
    try:
        (task,) = env.all_tasks()
        await env.check_task(task)
        found = []
        for solves in (True, False):
            async with env.open(task) as state:
                response = await env.run_reference(task, state) if solves else ""
                found.append((await env.verify(Episode(task=task, response=response, state=state))).value)
        return found
    finally:
        await sandbox.close()


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("path", TASKS, ids=lambda path: path.name)
def test_the_oracle_gets_1_and_an_idle_agent_0_or_the_task_is_an_error(path, loop, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    if not shutil.which("apptainer"):
        pytest.skip("apptainer is not on the PATH")
    try:
        assert loop.run(rewards(path)) == [1, 0]
    except (Fault, UserError) as error:
        pytest.xfail(str(error))
    finally:
        for layer in snapshots.cache().glob("apptainer-*"):  # together they would fill the disk
            snapshots.remove(layer)
