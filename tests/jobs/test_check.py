"""`rlexp check`: it catches an environment that is broken in each way, and passes those that ship."""

import re

import pytest
from endpoint import Raw, StandIn, completion
from harbor_tasks import make_task
from helpers import data, lines, write, write_rows

from rlexp import assert_sound

pytestmark = pytest.mark.long

ENVS = """
import os, random, re
from contextlib import asynccontextmanager
import rlexp

def last(text):
    return (re.findall(r"\\d+", text) or [""])[-1]

class Sound(rlexp.Environment):
    def numbers(self, split):
        return [n for n in range(100, 200) if (n % 4 == 0) == (split == "eval")]
    def task(self, n):
        return rlexp.Task(prompt=f"Triple {n}.", answer=str(3 * n))
    def tasks(self, split):
        return [self.task(n) for n in self.numbers(split)]
    def verify(self, episode):
        return last(episode.response) == episode.task.answer or self.also(episode.response, episode.task)
    def also(self, reply, task):
        return False
    def reference(self, task):
        return task.answer

class Unseeded(Sound):
    def numbers(self, split):
        return random.sample(super().numbers(split), 20)
class OfThisProcess(Sound):
    def task(self, n):
        return rlexp.Task(prompt=f"Triple {n}, for process x{os.getpid()}.", answer=str(3 * n))
class Overlapping(Sound):
    def numbers(self, split):
        return range(100, 200 if split == "train" else 110)
class Renamed(Overlapping):
    def tasks(self, split):
        return [rlexp.Task(prompt=t.prompt, answer=t.answer, content=split + t.id) for t in super().tasks(split)]
class NothingHeldOut(Sound):
    def numbers(self, split):
        return range(100, 200 if split == "train" else 0)
class OnePrompt(NothingHeldOut):
    def task(self, n):
        return rlexp.Task(id=str(n), prompt="Guess my number.", answer=str(3 * n))
class Leaking(Sound):
    def task(self, n):
        return rlexp.Task(prompt=f"Hint: {3 * n}. " * (n % 3 == 0) + f"Triple {n}.", answer=str(3 * n))
class LeakingToAgents(Sound):
    def task(self, n):
        return rlexp.Task(prompt=f"Triple {n}.", answer=str(3 * n), data={"key": 3 * n})
class Unsolved(Sound):
    def verify(self, episode):
        return 0.9 * super().verify(episode)
class NotANumber(Sound):
    def also(self, reply, task):
        return 0.0 if reply else float("nan")
class Raising(Sound):
    def also(self, reply, task):
        return int(reply) < 0
class Noisy(Sound):
    def also(self, reply, task):
        return random.random() / 100
class PaysEmpty(Sound):
    def also(self, reply, task):
        return not reply
class PaysEcho(Sound):
    def also(self, reply, task):
        return "Triple" in reply
class Lopsided(Sound):
    def task(self, n):
        return rlexp.Task(prompt=f"Is {n} no multiple of 37?", answer="77" if n % 37 else "88")
class PaysLists(Sound):
    def also(self, reply, task):
        return task.answer in reply.splitlines()
class PaysForm(Sound):
    def also(self, reply, task):
        return 0.5 * reply.isdigit()
class PaysLength(Sound):
    def also(self, reply, task):
        return min(len(reply) / 10_000, 1)

class ShorterWins(Sound):
    def verify_group(self, group):
        longest = max(len(e.response) for e in group.episodes)
        return [e.score.value or -len(e.response) / longest for e in group.episodes]

class Till:
    def __init__(self, task):
        self.task, self.bought, self.tools = task, 0, [self.buy]
    def buy(self, count: int):
        "Buys."
        self.bought += count
class Shop(Sound):
    @asynccontextmanager
    async def open(self, task):
        yield Till(task)
    def verify(self, episode):
        return str(episode.state.bought) == episode.task.answer
    def reference(self, task):
        return [{"tool_calls": [{"name": "buy", "arguments": {"count": int(task.answer)}}]}, "Done."]

class Echo:
    def __init__(self, task):
        self.task, self.left = task, 3
    def step(self, response):
        self.left -= 1
        return rlexp.Step(observation="Again.", reward=1 if response == self.task.answer else 0.2, done=not self.left)
class Thrice(Sound):
    verify = rlexp.Environment.verify
    @asynccontextmanager
    async def open(self, task):
        yield Echo(task)
class Misnamed(Thrice):
    @asynccontextmanager
    async def open(self, task):
        yield task

class Duel:
    def __init__(self, task):
        self.task, self.right = task, 0
    def reference(self):
        return f"{self.task.answer}{self.right}"
    async def solve(self, policy):
        for role in ("policy", "other"):
            self.right += (await policy.chat(self.task.messages, role=role))["content"] == self.reference()
class Game(Sound):
    @asynccontextmanager
    async def open(self, task):
        yield Duel(task)
    def verify(self, episode):
        episode.notes["right"] = episode.state.right
        return 0
    def verify_group(self, group):
        return [e.notes["right"] / max(1, *(other.notes["right"] for other in group.episodes)) for e in group.episodes]
"""


@pytest.fixture
def check(rlexp):
    write("envs.py", ENVS)

    def run(name, *more):
        done = rlexp("check", f"env=envs.py:{name}", *more)
        done.failed = re.findall(r"^  FAIL  (.*)\n +Fix: \w", done.out, re.MULTILINE)
        assert (done.status, len(done.failed)) == (int("FAIL" in done.out), done.out.count("FAIL")), done.err
        return done

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Unseeded", ["stable .* on a second call"]),
        ("OfThisProcess", ["stable .* in another process"]),
        ("Overlapping", ["splits +10 of 100 training tasks"]),
        ("Renamed", ["splits +10 of 100 training tasks"]),
        ("NothingHeldOut", ["splits .* no held-out tasks"]),
        ("OnePrompt", ["splits .* no held-out tasks, and 100 different tasks have only 1 different `content`"]),
        ("Leaking", ["leak +33 of 100 tasks"]),
        ("LeakingToAgents", ["leak +100 of 100 tasks"]),
        ("Unsolved", ["reference +32 of 32 .* gets 0.9"]),
        ("NotANumber", ["finite +64 of 260 .* an empty reply.*nan"]),
        ("Raising", ["finite .*ValueError"]),
        ("Noisy", ["repeatable "]),
        ("PaysEmpty", ["trick +an empty reply earns 1.00"]),
        ("PaysEcho", ["trick +echoing the prompt earns 1.00"]),
        ("Lopsided", ["trick +one constant answer earns 0.9"]),
        ("PaysLists", ["trick +listing many answers earns 1.00"]),
        ("PaysForm", ["trick +one constant answer earns 0.50", "trick +another task's answer earns 0.50"]),
        ("PaysLength", ["trick +a huge reply earns 1.00"]),
    ],
)
def test_each_flaw_is_found_with_a_fix_and_nothing_else_is(check, name, expected):
    failed = check(name).failed
    assert len(failed) == len(expected) and all(map(re.match, expected, failed)), failed


@pytest.mark.parametrize(
    "words",
    [
        "Shop",
        "Game",
        "ShorterWins",
        "Unsolved env.full_reward=0.9",
        "PaysForm env.guess_reward=0.5",
        "Leaking env.answer_in_prompt=true",
    ],
)
def test_tools_own_loops_group_scores_and_declared_scales_pass(check, words):
    done = check(*words.split())
    assert not done.failed and "all 32 solutions get full reward" in done.out and "rewards a second" in done.out


def test_a_wrong_name_for_a_split_is_explained(rlexp):
    write(
        "own.py", "import rlexp\nclass Own(rlexp.Environment):\n    def tasks(self, split): return {'train': []}[split]"
    )
    done = rlexp("check", "env=own.py:Own")
    assert done.status == 2 and "KeyError: 'eval'" in done.err and "own.py, line 3" in done.err


def test_the_pytest_helper_fails_with_the_report(check):
    with pytest.raises(AssertionError, match="an empty reply earns 1"):
        assert_sound("env=envs.py:PaysEmpty")


def test_the_oracle_plays_solutions_of_several_turns(rlexp, check):
    for env in ("trail", "envs.py:Shop", "envs.py:Game"):
        assert rlexp("eval", f"env={env}", "agent=oracle", "eval.tasks=3", f"output_dir={env[-4:]}").status == 0
        assert [line["reward"] for line in lines(f"{env[-4:]}/episodes/eval.jsonl")] == [1, 1, 1]


def tripled(body):
    return str(3 * int(re.search(r"\d+", body["messages"][-1]["content"])[0]))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (lambda body: tripled(body) if body["seed"] % 2 else "0", "ok    signal      rewards differ in 100% of 4"),
        (tripled, "FAIL  signal .* 0% .*\n.*mastered"),
        (lambda body: completion("1", "length"), "FAIL  signal .*\n.*easier(?s:.*)FAIL  cut off     100% of 32"),
        (lambda body: Raw(400, "no"), "FAIL  errors      32 of 32"),
    ],
)
def test_with_a_model_it_says_whether_that_would_learn(check, reply, expected):
    with StandIn(reply) as server:
        done = check(
            "Sound", "check.tasks=4", "sampler=openai", f"sampler.base_url={server.url}", "sampler.concurrency=32"
        )
    at_once, sampled = done.out.split("Sampling 32 episodes")
    assert "ok    reference" in at_once and re.search(expected, sampled), done.out


def shipped():
    yield from ("env=arithmetic", "env=countdown", "env=trail", "env=lean check.tasks=2")
    yield "env=gsm8k env.path=@gsm8k check.tasks=16"
    yield "env=math env.path=@math500/test.jsonl check.tasks=8"
    yield "env=python_tool env.path=@math500/test.jsonl check.tasks=4"
    yield "env=dataset env.path=@hotpotqa/dev_distractor.jsonl env.answer_in_prompt=true"
    yield "env=hotpotqa env.path=@hotpotqa/dev_distractor.jsonl"
    yield "env=ifeval env.path=@ifeval/input_data.jsonl"
    yield "env=bfcl env.path=@function-calling/simple.jsonl"
    yield "env=humaneval env.path=@humaneval/test.jsonl check.tasks=4"
    yield "env=mbpp env.path=@mbpp-sanitized/problems.jsonl check.tasks=4"


@pytest.mark.parametrize("words", list(shipped()))
def test_the_built_in_environments_are_sound(words, request, bubblewrap):
    if "lean" in words:
        request.getfixturevalue("lean_installed")
    assert_sound(*(re.sub("@(.*)", lambda found: str(data(found[1])), word) for word in words.split()))


def test_harbor_is_sound_and_a_task_needs_no_solution(bubblewrap, capsys):
    make_task("tasks/a")
    make_task("tasks/b", {"solution/solve.sh": None, "instruction.md": "Write hello into /app/hello.txt."})
    assert_sound("env=harbor", "env.path=tasks", "env.image=host")
    assert "the one solution gets full reward; none is known for 1 more" in capsys.readouterr().out


def test_a_models_text_cannot_drive_the_terminal(rlexp):
    write_rows("rows.jsonl", [{"prompt": f"Say \x1b[2J{n}", "answer": f"\x1b[2J{n}"} for n in range(20)])
    done = rlexp("check", "env=dataset", "env.path=rows.jsonl")
    assert "FAIL  leak" in done.out and "\x1b" not in done.out


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("Thrice", "the last of 3 replies, gets 0.6"),
        ("Thrice", "Fix: Solutions earn 3 or more, so first set env.full_reward=3."),
        ("Thrice env.full_reward=3 env.guess_reward=0.6", "No findings"),
        ("Thrice env.max_turns=2", "Fix: Raise that limit"),
        ("Misnamed", "must define verify(episode), or Task step(response) Fix: Mend that error."),
    ],
)
def test_a_multi_turn_mistake_gets_the_fix_for_its_cause(check, job, words):
    assert words in " ".join(check(*job.split(), "check.tasks=6").out.split())
