"""A taskset for the `verifiers.v1` of 0.1.14, which gives each rollout of a group a number of its own."""

from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.utils import sandbox_utils


class Numbered(vf.Taskset):
    async def init_group(self, task, num_rollouts):
        prompts = [[{"role": "user", "content": f"Say {n} of {num_rollouts}."}] for n in range(num_rollouts)]
        tasks = [vf.Task({**task, "prompt": prompt, "own": str(n)}).freeze() for n, prompt in enumerate(prompts)]
        return tasks, [vf.State.for_task(task) for task in tasks]


@vf.reward(weight=1.0)
async def exact(task, state):
    if state["completion"][-1]["content"] == "raise":
        raise OSError("the judge is down")
    return float(state["completion"][-1]["content"] == task["own"])


@vf.reward(stage="group", weight=0.1)
async def company(tasks, states):
    return [len(states)] * len(states)


@vf.cleanup(stage="group")
async def count(tasks, states):
    with Path("freed").open("a") as file:
        print(len(states), file=file)


async def shell(command: str, sandbox) -> str:
    """Runs a command."""
    return "done"


async def outage(*args):
    raise OSError("the sandboxes are down")


def load_environment(sandboxed=False):
    sandbox_utils.create_sandbox_lease = outage  # so that no test reaches the service
    toolsets = [vf.Toolset(tools=[shell], sandbox={"image": "python"})] if sandboxed else []
    rows = [{"question": f"Task {n}"} for n in range(20)]
    return vf.Env(taskset=Numbered(source=rows, rewards=[exact, company], cleanups=[count], toolsets=toolsets))
