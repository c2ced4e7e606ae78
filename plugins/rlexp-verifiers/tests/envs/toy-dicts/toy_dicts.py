"""Two turns for verifiers 0.1.10. Under a later release it would find no reply."""

import verifiers as vf
from datasets import Dataset


class Twice(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        return [{"role": "user", "content": "Again?"}]


def said_a(completion):
    return float(any(isinstance(message, dict) and message["content"] == "a" for message in completion))


def company(states) -> list[float]:
    return [len(states)] * len(states)


def load_environment():
    rows = Dataset.from_list([{"question": f"Task {n}"} for n in range(20)])
    return Twice(dataset=rows, rubric=vf.Rubric(funcs=[said_a, company], weights=[1, 1]), max_turns=2)
