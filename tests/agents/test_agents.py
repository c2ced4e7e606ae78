"""Users' own agents, as functions."""

import subprocess
from pathlib import Path

import pytest
from helpers import RLEXP, ROOT, assert_counts_add_up, lines, play, running, summary, tool_call, wait_for, write

from rlexp import UserError
from rlexp.core.errors import Fatal
from rlexp.core.records import trajectories

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("offline")]
AGENT = """
import asyncio, json, os, subprocess, time, urllib.request
import rlexp

def ask(url, text, model="m"):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": text}]}).encode()
    return json.load(urllib.request.urlopen(f"{url}/chat/completions", body))["choices"][0]["message"]["content"]

@rlexp.agent
def solve(task, base_url):
    order = ask(base_url, task.prompt)
    child = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True, text=True)
    with open("pids", "a") as pids:
        print(child.stdout, os.getpid(), file=pids)
    while order == "hang":
        time.sleep(0.01)
    if order == "die":
        os._exit(7)
    if order == "exit":
        exit(3)
    if order == "raise":
        raise RuntimeError("the database is down")
    return {"list": [1], "none": None}.get(order, order) if order != "{" else json.loads(order)

async def blocking(problem, url, suffix=""):
    assert problem.answer is None
    return ask(url, problem.prompt) + suffix

def unchanged(prompt):
    return ask(os.environ["OPENAI_BASE_URL"], prompt)

def typed(question: str):
    return question

def typed_task(task: "str"):
    return task

def stubborn(task, base_url):
    try:
        return ask(base_url, "hi")
    except OSError:
        return "caught"

def early(task, base_url):
    raise KeyError("typo")

async def direct(messages, policy):
    return (await policy.chat(messages))["content"]

@rlexp.reward
def score(task, response):
    return task.answer is not None and response == "fine"
"""
GAME = """
import contextlib, types, rlexp

class Game(rlexp.Environment):
    offers = ()

    def tasks(self, split):
        return [rlexp.Task(prompt="Your move.")] * (split == "train")

    @contextlib.asynccontextmanager
    async def open(self, task):
        yield types.SimpleNamespace(step=lambda response: rlexp.Step(done=True))
"""


@pytest.fixture
def options(tiny):
    write("mine.py", AGENT)
    return [f"model.name={tiny}", "reward=mine.py"]


def pids():
    return [int(pid) for pid in Path("pids").read_text().split()]


@pytest.mark.parametrize("name", ["langgraph_agent", pytest.param("agents_sdk", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_examples_call_a_tool_and_give_one_row_streaming_or_not(tiny, name):
    def reply(prompt):
        result = prompt.partition("<tool_response>\n")[2].partition("\n")[0]
        return f"It is {result}" if result else "I add. " + tool_call("add", b=40, a=2)

    for options in (["agent.kwargs.streaming=false"], ["agent.kwargs.streaming=true", "agent.isolate=false"]):
        for episode in play([f"experiment={name}", f"model.name={tiny}", *options], reply, size=2)[0].episodes:
            assert (episode.error, episode.status, episode.response) == ("", "ok", "It is 42")
            assert [len(chain.calls) for chain in trajectories(episode)] == [2]


@pytest.mark.parametrize("name", ["typed", "typed_task"])
def test_a_first_parameter_for_text_gets_the_prompt_and_a_warning_of_what_it_misses(options, caplog, name):
    (group,) = play([*options, f"agent=mine.py:{name}", "env.system_prompt=Be brief."], str)
    assert group.episodes[0].response == group.episodes[0].task.messages[-1]["content"]
    assert "only the task's last message" in caplog.text


def test_an_agent_that_cannot_call_an_optional_step_is_warned(options, caplog):
    write("game.py", GAME)
    (group,) = play([*options, "agent=mine.py:typed", "env=game.py:Game"], str, size=2)
    assert [episode.response for episode in group.episodes] == ["Your move."] * 2
    assert caplog.text.count("cannot call the environment's `step`") == 1


@pytest.mark.slow
def test_a_mix_in_which_nothing_can_be_scored_stops_at_once(rlexp, options):
    done = rlexp(*options, "agent=mine.py:early", "sources=[arithmetic,countdown]", "eval.tasks=2", "output_dir=run")
    assert (done.status, summary()["steps"]) == (1, 0) and "No source's held-out episodes" in done.err


def test_a_hung_or_crashing_agent_costs_one_episode_and_leaves_no_process(options):
    orders = ["fine", "hang", "die", "exit", "raise", "{", "list", "none", "fine"]
    queue = iter(orders)
    (group,) = play(
        [*options, "agent=mine.py", "agent.concurrency=1", "env.max_seconds=3"], lambda _: next(queue), size=9
    )
    assert [(e.status, e.score and e.score.value) for e in group.episodes] == [
        ("ok", 1), ("timeout", 0), ("error", None), ("error", None), ("error", None), ("crashed", 0), ("error", None),
        ("ok", 0), ("ok", 1),
    ]  # fmt: skip
    _, _, died, _, raised, misread, listed, none, _ = group.episodes
    assert ("status 7" in died.error, "mine.py, line" in raised.error, "as text" in listed.error) == (True,) * 3
    assert ("JSONDecodeError" in misread.score.reason, none.response) == (True, "none")
    assert len(pids()) == 18 and not any(map(running, pids()))


@pytest.mark.parametrize(("on_crash", "statuses"), [("grade", ["crashed"] * 2), ("error", ["error"] * 2)])
def test_which_crashes_are_graded_can_be_set(options, on_crash, statuses):
    queue = iter(["raise", "{"])
    (group,) = play([*options, "agent=mine.py", f"agent.on_crash={on_crash}"], lambda _: next(queue), size=2)
    assert [episode.status for episode in group.episodes] == statuses


@pytest.mark.parametrize(
    "agent", ["blocking", "blocking agent.isolate=false", "unchanged", "direct", "blocking agent.kwargs.suffix=''"]
)
def test_the_forms_that_an_agent_may_take(options, agent):
    (group,) = play([*options, *f"agent=mine.py:{agent}".split()], lambda _: "fine", size=3)
    assert group.rewards == [1, 1, 1]


def test_an_agent_cannot_turn_a_fault_into_a_number(options):
    def broken(prompt):
        raise Fatal("the sampler died")

    with pytest.raises(Fatal, match="sampler died"):
        play([*options, "agent=mine.py:stubborn"], broken)
    (group,) = play([*options, "agent=mine.py:early"], broken)
    assert (group.rewards, "KeyError" in group.episodes[0].error) == ([], True)


@pytest.mark.parametrize(
    ("override", "words"),
    [("agent=mine.py:solv", "Did you mean solve"), ("agent=mine.py:score agent.kwargs.x=1", "no such parameter"),
     ("agent=mine.py:unchanged agent.isolate=false", "cannot find the model"), ("agent=nowhere.py", "no file"),
     ("env.tools=[mine.py:nothing]", "has no 'nothing'"),
     ("env.mcp=[{}]", "either `command` or `url`")],
)  # fmt: skip
def test_mistakes_are_named_before_any_episode(options, override, words):
    with pytest.raises(UserError, match=words):
        play([*options, *override.split()], None)


@pytest.mark.slow
def test_the_openai_example_trains_in_rollout_workers(rlexp, toy):
    agent = f"agent={ROOT}/experiments/openai_agent.py"
    done = rlexp(
        *toy, agent, "trainer.steps=2", "eval.tasks=2", "runtime.workers=1", "agent.concurrency=4", "tracker=none"
    )
    assert done.status == 0, done.err
    assert summary()["episodes"]["trained"] > 0 and "error" not in summary()["episodes"]
    assert max(step["logprob_gap/max"] for step in lines("run/metrics.jsonl")) < 1e-4
    assert_counts_add_up()


@pytest.mark.slow
def test_killing_the_run_kills_its_agents(options):
    write("mine.py", AGENT.replace('order == "hang"', "True"))
    with subprocess.Popen([*RLEXP, *options, "agent=mine.py", "eval.tasks=2", "tracker=none"]) as run:
        try:
            wait_for(lambda: Path("pids").exists() and len(pids()) == 4, of=run)
        finally:
            run.kill()
    wait_for(lambda: not any(map(running, pids())), 20)
