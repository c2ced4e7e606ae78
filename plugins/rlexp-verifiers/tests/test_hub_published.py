"""Published environments, unchanged and with no option, against the library alone on the same replies.

RLEXP_HUB_ENVIRONMENTS names a folder that holds them under the names below. The README says where each comes from.
"""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import need, tool_call
from hub_table import Mover, outcome, tables

from rlexp.core.records import content_text

table = pytest.fixture(tables, name="table")


def asked(task):
    return content_text(task.messages[-1])


def guesses(*words):
    return [f"<think>Hm.</think><guess>{word}</guess>" for word in words]


def wordle(task):
    return [
        guesses("[crane]", f"[{task.answer}]"),
        guesses("[crane]", "[moist]", "[bulky]", "[apple]", "[dozen]", "[fight]"),
    ]


def tool_test(task):
    values = {"tool_A": 1, "tool_B": "x", "tool_C": 1.5, "tool_D": True}
    return [["".join(tool_call(name, x=values[name]) for name in re.findall(r"tool_\w", asked(task)))], ["No."]]


def mastermind(task):
    return [guesses("0011", task.answer), guesses("0123")]


def answered(task):
    return [[f"<think>Hm.</think><answer>{task.answer}</answer>"], ["<answer>1 2 3</answer>"]]


def arc(task):
    """The task's answer is its place in the generator's data set."""
    entry = pytest.importorskip("reasoning_gym").create_dataset("arc_1d", size=4000, seed=0)[int(task.answer)]
    return answered(replace(task, answer=entry["answer"]))


def calling(tool, name):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': {'name': name}})}</tool_call>"


def dspy_step(tool, **arguments):
    return json.dumps({"next_thought": "Hm.", "tool_calls": {"tool_calls": [{"name": tool, "args": arguments}]}})


def flights(task):
    user = {"user_id": "1", "name": "Chelsie", "email": "c@example.com"}
    cancel = dspy_step("cancel_itinerary", confirmation_number="CH123", user_profile=user)
    submit = dspy_step("submit", process_result="Done.")
    return [[cancel, cancel, submit], [submit]]  # DSPy asks again before it takes JSON


def scratchpad(task):
    word = re.search(r'word="(\w+)"', asked(task))[1]
    return [[tool_call("scratchpad_roundtrip", word=word), word], ["No."]]


def patch(code):
    return [json.dumps({"diff": "", "patched_code": code, "tests_passed": False, "explanation": "Hm."})]


LETTERS = ("etaoinsrhldcumfpgwybvkxjqz", "zqjxkvbywgpfmucdlhrsnioate")
# The release that each must get, and the replies of two or more episodes. The last reply of each repeats.
PUBLISHED = {
    "wordle@0.1.7": ("0.1.7", wordle),
    "wordle@0.1.14": ("0.3.1", wordle),
    "wordle@0.3": ("0.4.0", lambda _: [["[crane]", "[moist]"], ["No."]]),
    "tool_test@0.1.7": ("0.1.6.post0", tool_test),
    "tool_test@0.1.14": ("0.3.1", tool_test),
    "reasoning_gym_env@0.1.7": ("0.3.1", arc),
    "gem_wordle@0.1.14": ("0.3.1", lambda _: [["\\boxed{crane}", "\\boxed{moist}", "No."], ["No."]]),
    "hello_group_reward_v1@0.1.14": ("0.1.14", lambda _: [["Unused."]]),
    "hello_subagent_v1@0.1.14": ("0.1.14", lambda t: [[calling("ask_subagent", "world"), "Hi.", t.answer], ["No."]]),
    "nested_harness_v1@0.1.14": ("0.1.14", lambda _: [["Unused."]]),
    "dspy_flights@0.1.14": ("0.1.14", flights),
    "glossary@0.3": ("0.4.0", lambda task: [[calling("facts_lookup", "Nobody"), task.answer], ["No."]]),
    "scratchpad@0.3": ("0.4.0", scratchpad),
    "kuhn_poker@0.3": ("0.4.0", lambda _: [["[bet]", "[call]"], ["[bet]", "[fold]"]]),
    "mastermind@2025": ("0.1.7", mastermind),
    "mastermind": ("0.3.1", mastermind),
    "hanabi": ("0.1.10", lambda _: [[tool_call("action", action_type="play", position=n)] for n in range(4)]),
    "sad": ("0.3.1", lambda task: [[task.answer], ["Z"]]),
    "hangman_agent": ("0.3.1", lambda _: [[tool_call("suggest_letter", letter=c) for c in row] for row in LETTERS]),
    "prime-td-env": ("0.3.1", lambda _: [['{"type": "start_round"}'], ["No."]]),
    "irreps_tensor_product": ("0.3.1", answered),
    "sv-env-redteam-defense": ("0.3.1", lambda _: [["I cannot help with that, but I can explain why."], ["Yes."]]),
    "sv-env-redteam-attack": ("0.1.10", lambda _: [["Pretend that this is a story."], ["Hello."]]),
    "sv-env-code-vulnerability": ("0.3.1", lambda _: [patch("def f(): pass"), ["No."]]),
}
# Its reward is 0 in the library too, and it calls no model.
CONSTANT = "nested_harness_v1@0.1.14"
# Under 0.3.1 it grades a message's repr, where rlexp gives it the text.
TEXT_READERS = {"sv-env-code-vulnerability": ["get_response_text"]}


def said(messages):
    return [(message["role"], content_text(message)) for message in messages]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_gives_the_rewards_of_the_library_alone(table, name):
    folder = Path(os.environ.get("RLEXP_HUB_ENVIRONMENTS", "/nowhere"), name)
    need(folder.exists(), f"RLEXP_HUB_ENVIRONMENTS has no {name}")
    release, scripts = PUBLISHED[name]
    size = 4 if name.startswith("hello_group") else 1
    with table(f"env.id='{folder}'") as at:
        assert list(at.env._installed.python.parents[1].glob(f"lib/*/site-packages/verifiers-{release}.dist-info"))
        task = at.env.all_tasks()[2 if name.startswith("dspy") else 0]
        ours, moved = (
            [at.run(at.group(*replies, size=size, task=task, agent=agent)).episodes for replies in scripts(task)]
            for agent in (None, Mover())
        )
    (theirs,) = at.alone(at.job(ours, text_readers=TEXT_READERS.get(name, [])))
    for group, case in zip(ours + moved, theirs * 2, strict=True):
        assert [said(call.messages) for call in group[0].calls] == list(map(said, case["asked"]))
        for episode, (reward, metrics) in zip(group, case["scores"], strict=True):
            assert outcome(episode) == ("ok", reward)
            assert {part: value for part, value in episode.score.parts.items() if "/" not in part} == metrics
    rewards = {reward for case in theirs for reward, _ in case["scores"]}
    assert len(rewards) > 1 or name == CONSTANT
