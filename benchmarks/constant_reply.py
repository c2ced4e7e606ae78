"""How many of env=lean's held-out theorems one fixed reply proves: the level that training has to beat.

python benchmarks/constant_reply.py [OVERRIDE ...]   such as env.project=batteries eval.tasks=100
"""

import asyncio
import sys

from rlexp import Episode, Resources
from rlexp.plan.overrides import load_settings
from rlexp.rollout.tasks import Tasks
from rlexp.sandboxes.bubblewrap import Bubblewrap

TACTICS = ("rfl", "simp", "simp_all", "omega", "decide", "grind", "induction n <;> grind")
AUTOMATION = "first | rfl | decide | (simp; done) | (simp_all; done) | grind | (induction n <;> grind)"
UNIFYING = "exact ⟨_, rfl⟩ | exact h _ g | exact h _ rfl | solve_by_elim"
WITNESSES = " | ".join(f"(exists {witness}; done)" for witness in range(2, 10))
CHAINS = (AUTOMATION, f"{AUTOMATION} | {UNIFYING} | {WITNESSES}")


async def main() -> None:
    settings = load_settings(["env=lean", *sys.argv[1:]])
    env = settings.env
    tasks = Tasks(env, seed=0).held_out[: settings.run.eval.count]
    await env.setup(Resources(env=env, sandbox=Bubblewrap()))
    proved = dict.fromkeys((*TACTICS, *CHAINS), 0.0)
    try:
        for task in sorted(tasks, key=lambda task: task.origin or ""):  # a project's by file, as each is loaded once
            for reply in proved:
                proved[reply] += (await env.verify(Episode(task=task, response=reply))).value
    finally:
        await env.teardown()
    for reply, count in proved.items():
        print(f"{count / len(tasks):.3f}  {reply}")


if __name__ == "__main__":
    asyncio.run(main())
