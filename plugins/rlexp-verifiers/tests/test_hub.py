"""With the real library, in each generation's own virtual environment. A worker takes seconds to start."""

import asyncio
import gc
import json
import subprocess
from pathlib import Path

import pytest
from helpers import RLEXP, descendants, lines, running, summary, tool_call, wait_for, write
from hub_table import CLASSIC, DICTS, HARNESS, OLD, V1, Mover, outcome, tables
from rlexp_verifiers.env import Hub
from rlexp_verifiers.rows import Index
from rlexp_verifiers.splits import share_out

import rlexp as api
from rlexp.core.records import trajectories

table = pytest.fixture(tables, name="table")
SOPHISTRY, STAROS = "'sophistry-bench-sprint==0.1.6'", "'staros-stardata==0.1.1'"


def is_error(episode, words):
    return outcome(episode) == ("error", None) and words in episode.error


def worker_pid():
    return int(Path("pid").read_text())


@pytest.mark.slow
def test_a_multi_turn_environment_and_its_failures(table, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "dummy-judge")
    monkeypatch.setenv("PRIME_API_KEY", "dummy-prime")
    with table(CLASSIC, "env.args.kind=turns", "env.reward_threshold=1") as at:
        answer, first_worker = at.task.answer, worker_pid()
        right = at.play("Hm.STOP and more", answer)
        assert right.calls[1].messages[1:] == [
            {"role": "assistant", "content": "Hm."},
            {"role": "user", "content": "Again?"},
        ]
        assert (right.response, right.score.value, right.score.correct) == (answer, 1, True)
        assert right.score.parts == {"exact": 1, "keys_seen": 0, "num_turns": 2, "percent_correct": 1}
        empty = at.play("")
        assert (outcome(empty), empty.score.correct, len(empty.calls)) == (("ok", 0), False, 2)

        assert is_error(at.play("raise"), "The reward function exact raised: the judge is down")
        assert is_error(at.play("fail"), "InfraError: the sandbox is gone")
        assert is_error(at.play("late"), "timed out in the environment's own code")
        at.chat.context = 500
        assert outcome(at.play("long")) == ("truncated", 0)
        at.env.max_turns = 1
        assert outcome(at.play(answer)) == ("max_turns", 1)
        at.env.max_turns, at.env.max_seconds = 50, 2
        for at.env.on_limit in ("zero", "score"):
            assert is_error(at.play("hang"), "env.max_seconds")
        at.env.max_seconds = 600
        at.until(lambda: len(Path("freed").read_text().splitlines()) == 7)  # those that hung have no state

        for episode in at.run(at.group("hang", "die", size=2)).episodes:
            assert is_error(episode, "died with status 7") and "Environments print." in episode.error
        assert outcome(at.play(answer)) == ("ok", 1)
        assert worker_pid() != first_worker
    assert not running(worker_pid())


def test_a_tool_environment_with_its_own_eval_set(table, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "dummy-judge")
    with table(CLASSIC, "env.args.kind=tool", "env.pass_env=[JUDGE_API_KEY]") as at:
        assert [len(at.env.tasks("train")), len(at.env.tasks("eval")), len(at.env.all_tasks())] == [55, 5, 5]
        episode = at.play(tool_call("add", a=2, b=3), at.task.answer)
        assert episode.calls[1].messages[-1]["content"] == "sum=5"
        assert outcome(episode) == ("ok", 1) and len(trajectories(episode)) == 1
        assert (episode.score.parts["add_calls"], episode.score.parts["keys_seen"]) == (1, 1)
        moved = at.play(tool_call("add", a=2, b=3), at.task.answer, agent=Mover())
        assert (moved.score, len(trajectories(moved))) == (episode.score, 1)
        assert [call.prompt_ids for call in moved.calls] == [call.prompt_ids for call in episode.calls]


def test_a_group_is_scored_together_and_always_freed(table):
    with table(CLASSIC, "env.args.kind=group", "sampler.max_tokens=10") as at:
        answer = at.task.answer
        group = at.run(at.group("1", answer, "long one", "x" * 20, size=4))
        assert {e.response: outcome(e) for e in group.episodes} == {
            "1": ("ok", 1),
            answer: ("ok", 0.5),
            "long one": ("ok", 0),
            "x" * 10: ("truncated", 0),
        }
        at.until_freed("1", answer, "long one", "x" * 10)
        assert all(is_error(e, "the judge is down") for e in at.run(at.group("raise", "1", size=2)).episodes)
        at.until_freed("raise", "1")

        async def abandon():
            playing = asyncio.create_task(at.group("1", never := asyncio.sleep(3600), size=2))
            await asyncio.to_thread(wait_for, lambda: at.env._holders and never.cr_suspended)
            playing.cancel()
            await asyncio.wait([playing])

        at.run(abandon())
        at.until(lambda: gc.collect() >= 0 and not at.env._holders)
        at.until(lambda: Path("freed").exists() and "'1'" in Path("freed").read_text())


def test_a_reward_that_takes_the_str_of_a_reply_gets_its_text(table):
    with table(CLASSIC, "env.args.kind=text") as at:
        assert outcome(at.play(at.task.answer)) == ("ok", 2)


@pytest.mark.parametrize(("other", "stopped"), [(1, 0), (-1, -1)])
def test_a_stopped_rollout_never_beats_one_that_was_scored(other, stopped):
    env, task = Hub(), api.Task(prompt="?")
    cut = api.Episode(task=task, status="truncated")
    cut.score = env._score(None, cut)
    group = api.Group(episodes=[cut, api.Episode(task=task, score=api.Score(value=other))])
    assert [score.value for score in asyncio.run(env.verify_group(group))] == [stopped, other]


def test_another_agent_plays_a_single_turn(table):
    Path("twice.py").write_text(
        "async def solve(task, policy):\n"
        "    return ''.join([(await policy.chat(task.messages))['content'] for _ in range(2)])"
    )
    with table(CLASSIC, "env.args.kind=group", "agent=function", "agent.function=twice.py:solve") as at:
        answer = at.task.answer
        right = at.play(answer[:1], answer[1:])
        assert (len(right.calls), outcome(right), right.score.parts["exact"]) == (2, ("ok", 1.5), 1)
        assert outcome(at.play("")) == ("ok", 1)
        assert is_error(at.play("rai", "se"), "the judge is down")
        assert at.play("<think>Hm.</think>", answer).score.parts["exact"] == 0  # as the library's own loop has it
        at.until_freed(answer, "", "raise", f"<think>Hm.</think>{answer}")


MINE = """
async def solve(policy, state):
    await state.start()
    while not state.done:
        if (reply := (await policy.chat(state.messages))["content"]) == "quit":
            return
        await state.move(reply.strip("!"))
"""


def test_another_agent_plays_many_turns(table):
    write("mine.py", MINE)
    with table(CLASSIC, "env.args.kind=turns", "env.args.turns=3", "agent=mine.py:solve") as at:
        answer = at.task.answer
        right = at.play("One!", "Two", f"{answer}!")
        assert (outcome(right), right.score.parts["num_turns"]) == (("ok", 1), 3)
        assert [message["content"] for message in right.calls[1].messages[1:]] == ["One", "Again?"]
        left = at.play(answer, "quit")
        assert (outcome(left), left.score.parts["num_turns"]) == (("ok", 1), 1)
        assert is_error(at.play("fail"), "InfraError: the sandbox is gone")
        at.env.max_turns = 2
        assert outcome(at.play("One", answer)) == ("max_turns", 1)
        at.until_freed(answer, answer, "fail", answer)
        at.env.max_seconds = 1
        assert is_error(at.play("hang"), "env.max_seconds")


def test_an_agent_that_only_reads_the_state_answers_with_its_response(table):
    write("once.py", "async def solve(policy, state):\n    await state.start()\n    await policy.chat(state.messages)")
    with table(CLASSIC, "env.args.kind=text", "agent=once.py:solve") as at:
        assert outcome(at.play(at.task.answer)) == ("ok", 2)


def test_score_plays_the_tool_call_that_a_saved_episode_ended_with(rlexp):
    called = json.dumps([{"name": "add", "arguments": '{"a": 2, "b": 3}'}])
    row = {"prompt": "What is 100 + 101?", "response": "", "calls": [{"tool_calls": called}]}
    write("rows.jsonl", json.dumps(row))
    done = rlexp("score", "env=hub", CLASSIC, "env.args.kind=tool", "input=rows.jsonl", "output_dir=run")
    assert done.status == 0, done.err
    assert lines("run/scores.jsonl")[0]["parts"]["add_calls"] == 1


@pytest.mark.slow
def test_score_needs_the_reply_of_another_role(rlexp):
    asked = {"prompt": "What is 100 + 101?"}
    rows = [asked | {"response": "review"}, asked | {"earlier_replies": ["review"], "response": "Poor."}]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    done = rlexp("score", "env=hub", V1, "env.max_tasks=50", "input=rows.jsonl", "output_dir=run")
    assert done.status == 0, done.err
    unreviewed, reviewed = lines("run/scores.jsonl")
    assert (unreviewed["reward"], reviewed["reward"]) == (None, 0)
    assert "the role critic" in unreviewed["reason"]


def test_score_finds_the_task_of_each_row(rlexp):
    asked = {"prompt": "What is 100 + 101?"}
    rows = [
        asked | {"earlier_replies": ["Hm."], "response": "201"},
        {"question": "What is 101 + 102?", "answer": 203, "earlier_replies": '["203"]', "response": "201"},
        asked | {"response": "201"},
        asked | {"earlier_replies": ["One", "Two"], "response": "201"},
    ]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    done = rlexp("score", "env=hub", CLASSIC, "env.args.kind=turns", "input=rows.jsonl", "output_dir=run")
    assert done.status == 0, done.err
    scores = lines("run/scores.jsonl")
    assert [(row["reward"], row["parts"].get("num_turns")) for row in scores] == [(1, 2), (0, 2), (1, 1), (None, None)]
    assert "ended after 2 of the 3 replies" in scores[3]["reason"]


@pytest.mark.parametrize(
    ("row", "found"),
    [
        ({"task_id": "train-1-b"}, "train-1-b"),
        ({"prompt": [{"role": "user", "content": "Guess."}], "answer": "A"}, "train-0-a"),
        ({"prompt": "Guess."}, "2 tasks have this prompt"),
        ({"prompt": "Guess.", "answer": "C"}, "has no task"),
        ({"task_id": "train-1-a"}, "has no task"),
        ({}, "names no task"),
        ({"task_id": "train-1-b", "earlier_replies": "Hm."}, "Make it a JSON list"),
        ({"task_id": "train-1-b", "calls": [{}, {}]}, "had several replies"),
        ({"task_id": "train-1-b", "calls": [{"tool_calls": "add"}]}, "not as a run writes them"),
    ],
)
def test_a_row_names_exactly_one_task(row, found):
    index = Index([api.Task(prompt="Guess.", answer=c.upper(), id=f"train-{n}-{c}") for n, c in enumerate("ab")])
    if found.startswith("train"):
        assert index.task(row).id == found
    else:
        with pytest.raises(api.UserError, match=found):
            index.task(row)


@pytest.mark.slow
def test_the_first_v1_sets_up_scores_and_cleans_up_whole_groups(table):
    with table(HARNESS) as at:
        group = at.run(at.group("1", size=3))
        assert [e.calls[0].messages[-1]["content"] for e in group.episodes] == [f"Say {n} of 3." for n in range(3)]
        assert group.rewards == pytest.approx([0.3, 1.3, 0.3])
        assert is_error(at.play("raise"), "the judge is down")
        assert outcome(at.play("")) == ("ok", 0.1)
        at.until_freed(3, 1, 1)


@pytest.mark.slow
def test_a_tool_that_gets_no_sandbox_is_an_error(table, monkeypatch):
    monkeypatch.setenv("PRIME_API_KEY", "dummy-prime")
    with table(HARNESS, "env.args.sandboxed=true", "env.pass_env=[PRIME_API_KEY]") as at:
        assert is_error(at.play(tool_call("shell", command="ls"), "0"), "the sandboxes are down")
        assert outcome(at.play(tool_call("no_such_tool"), "0")) == ("ok", 1.1)


@pytest.mark.slow
def test_the_release_with_dicts_scores_groups_limits_and_empty_replies(table):
    with table(DICTS) as at:
        group = at.run(at.group("a", size=2))
        assert group.rewards == [3, 3]
        assert outcome(at.play("")) == ("ok", 1)
        at.env.max_turns = 1
        assert outcome(at.play("a")) == ("max_turns", 2)


@pytest.mark.slow
def test_another_agent_is_refused_where_the_loop_is_the_environments(rlexp, tiny):
    done = rlexp(f"model.name={tiny}", "env=hub", CLASSIC, "env.args.kind=turns", "agent=single_turn")
    assert done.status == 2 and "cannot use the environment's `solve`" in done.err


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["default", "single_turn"])
def test_a_parser_that_expects_thinking_gets_it_under_any_agent(table, agent):
    with table(OLD, "env.args.single=true", f"agent={agent}") as at:
        assert outcome(at.play(f"<think>Hm.</think>{at.task.answer}")) == ("ok", 1)
        assert outcome(at.play(at.task.answer)) == ("ok", 0)


@pytest.mark.slow
def test_an_old_classic_game(table):
    with table(OLD) as at:
        answer, answers = at.task.answer, [{t.answer for t in at.env.tasks(split)} for split in ("train", "eval")]
        assert all(answers) and sum(map(len, answers)) == len(set.union(*answers)) == 40
        group = at.run(at.group(answer, tool_call("peek"), answer, size=2))
        quick, slow = sorted(group.episodes, key=lambda episode: len(episode.calls))
        assert (quick.score.value, slow.score.value, slow.score.parts) == (1.5, 1, {"found": 1, "first": 0})
        assert slow.calls[1].messages[-1]["content"] == "nothing"
        assert is_error(at.play("raise"), "The reward function found raised: the judge is down")
        at.env.max_turns = 2
        assert outcome(at.play("")) == ("max_turns", 0.5)


@pytest.mark.slow
def test_a_v1_environment(table):
    with table(V1, "env.max_tasks=50", "env.reward_threshold=2") as at:
        assert len(at.env.all_tasks()) == 50
        right, failed = at.play(at.task.answer), at.play("raise")
        assert (outcome(right), right.score.parts) == (("ok", 2), {"exact": 1, "percent_correct": 1})
        assert not right.calls[0].tools  # such as the default harness's shell
        assert is_error(failed, "the judge is down")


@pytest.mark.slow
def test_a_v1_environment_with_a_second_role(table):
    with table(V1, "env.max_tasks=50", "env.reward_threshold=2") as at:
        reviewed = at.play("review")
        assert [call.role for call in reviewed.calls] == ["policy", "critic"]
        assert (outcome(reviewed), reviewed.score.roles) == (("ok", 0), {})
        assert [call.role for call in at.play("review", agent=Mover()).calls] == ["policy", "critic"]
        at.env.max_turns = 1
        stopped = at.play("review")
        assert (outcome(stopped), stopped.score.parts) == (("max_turns", 0), {"percent_correct": 0})


@pytest.mark.slow
def test_v1_roles_earn_their_own_rewards_and_endless_tasks_are_cut(table):
    with table(V1, "env.args.train_critic=true", "env.args.solver.timeout.scoring=2") as at:
        assert len(at.env.all_tasks()) == 10_000
        score = at.play("review").score
        assert (score.value, score.roles, score.parts) == (0, {"critic": 0.25}, {"exact": 0, "critic/effort": 0.25})
        assert outcome(at.play("")) == ("ok", 0)
        assert is_error(at.play("hang"), "It ended in")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "needs env.id"),
        ([CLASSIC, "env.pass_env=[NO_SUCH_KEY]"], "NO_SUCH_KEY"),
        pytest.param([V1, "env.args.solver.harness.id=bash"], "runs the model's commands", marks=pytest.mark.slow),
        pytest.param(
            [f"env.id={STAROS}", "env.module=stardata.envs.sokoban_gym"], "stardata.puzzles", marks=pytest.mark.slow
        ),
        pytest.param([V1, "env.args.critic.runtime.type=prime"], "a cloud service", marks=pytest.mark.slow),
        pytest.param([V1, "env.args.critic.model=big"], "but no endpoint", marks=pytest.mark.slow),
        pytest.param([HARNESS, "env.args.sandboxed=true"], "Prime's cloud sandboxes", marks=pytest.mark.slow),
        pytest.param([CLASSIC, "env.args.kind=odd"], "there is no kind odd", marks=pytest.mark.slow),
    ],
)
def test_what_is_refused(table, overrides, words):
    with pytest.raises(api.UserError, match=words), table(*overrides):
        pass


POEM = (
    "The river keeps a quiet light,\nThe willow leans to hear,\nA heron folds the edge of night,\nAnd stars come clear."
)


def replies_to(task):
    quoted = max(task.messages[-1]["content"].splitlines(), key=len)[:60]
    argued = "".join(f"<claim>Point {n}.</claim><cite>{quoted}</cite>" for n in range(8))
    return [str(task.answer), POEM, argued, "<claim>One.</claim>"]


def test_third_party_rewards_are_those_of_the_library_alone(table):
    """Both packages go in one virtual environment, as each new one has to compile the library."""
    both, asked, ours = [f"env.id={SOPHISTRY}", f"env.extra=[{STAROS}]", "env.generation=classic"], [], []
    for module, args in {"sophistry_bench_sprint": {"n_items": 10}, "stardata.envs.constraint_gym": {}}.items():
        with table(*both, f"env.module={module}", *(f"env.args.{k}={v}" for k, v in args.items())) as at:
            tasks = at.env.all_tasks()[::5]
            ours.append([at.play(reply, task=task) for task in tasks for reply in replies_to(task)])
        asked.append(at.job([[episode] for episode in ours[-1]], text_readers=["_coerce", "_last_assistant_text"]))
    for episodes, cases in zip(ours, at.alone(*asked), strict=True):
        theirs = [case["scores"][0] for case in cases]
        assert [outcome(episode) for episode in episodes] == [("ok", reward) for reward, _ in theirs]
        assert len({reward for reward, _ in theirs}) > 1
        for episode, (_, metrics) in zip(episodes, theirs, strict=True):
            metrics.pop("component_metrics", None)  # it returns a dict, for which the library logs an error and a 0
            assert episode.score.parts == metrics


def test_it_trains_on_exactly_the_sampled_tokens(rlexp, tiny, monkeypatch):
    from rlexp.jobs.train import loop

    batches, make_rows = [], loop.make_rows

    def watched(groups, *more):
        batches.append(([e for group in groups for e in group.episodes], rows := make_rows(groups, *more)))
        return rows

    monkeypatch.setattr(loop, "make_rows", watched)
    job = ["env=hub", CLASSIC, "env.args.kind=digit", "sampler.max_tokens=12"]
    done = rlexp(*job, f"model.name={tiny}", "trainer.steps=3", "trainer.lr=1e-2", "output_dir=run")
    assert done.status == 0, done.err
    assert len(batches) == 3 and "error" not in summary()["episodes"]
    for episodes, rows in batches:
        assert len(rows) == sum(episode.fate == "trained" for episode in episodes) > 0
        for row in rows:
            first, second = episodes[row.episode].calls
            assert row.ids == second.prompt_ids + second.ids
            assert [row.ids[place] for place in row.positions] == first.ids + second.ids
            assert row.logprobs == first.logprobs + second.logprobs


def test_a_sound_environment_passes_the_check():
    api.assert_sound("env=hub", CLASSIC, "env.solution='{answer}'", "check.tasks=8")


@pytest.fixture
def command(rlexp, tiny):
    """Runs one on an environment that rewards a digit, and gives its output and episodes."""

    def run(*words):
        job = ["env=hub", CLASSIC, "env.args.kind=digit", "env.args.turns=1", "env.max_tasks=20", *words[1:]]
        done = rlexp(words[0], *job, f"model.name={tiny}", "env.reward_threshold=1", "output_dir=run")
        assert done.status == 0, done.err
        episodes = [line for file in Path("run/episodes").iterdir() for line in lines(file)]
        assert [episode["reward"] for episode in episodes] == [has_digit(episode["response"]) for episode in episodes]
        return done.out, episodes

    return run


def has_digit(text):
    return bool(set(text) & set("0123456789"))


@pytest.mark.slow
def test_eval_logs_the_parts_and_the_share_that_is_correct(command):
    _, episodes = command("eval", "sampler.max_tokens=12")
    (result,) = summary()["results"].values()
    share = sum(episode["reward"] for episode in episodes) / 20
    assert len(episodes) == 20 and 0 < share < 1
    assert result["parts"] == pytest.approx({"has_digit": share, "percent_correct": share, "num_turns": 1})


@pytest.mark.slow
def test_rollout_prints_the_episodes(command):
    out, episodes = command("rollout", "sampler.max_tokens=12")
    assert len(episodes) == 8 and "What is 1" in out and "has_digit" in out


@pytest.mark.slow
def test_datagen_keeps_what_is_correct(command):
    command("datagen", "sampler.max_tokens=100", "datagen.tasks=all")
    rows = lines("run/sft.jsonl")
    assert rows and all(has_digit(row["completion"][-1]["content"]) for row in rows)


@pytest.mark.slow
def test_a_stuck_worker_is_replaced(table):
    with table(CLASSIC, "reward.timeout=2", "env.stuck_seconds=1") as at:
        stuck = worker_pid()
        assert is_error(at.play("spin"), "reward.timeout")
        at.until(lambda: not running(stuck))
        assert outcome(at.play(at.task.answer)) == ("ok", 1)


@pytest.mark.slow
def test_a_worker_dies_with_its_driver(tiny):
    job = ["env=hub", CLASSIC, f"model.name={tiny}", "sampler.max_tokens=4", "trainer.steps=9999", "output_dir=run"]
    with subprocess.Popen([*RLEXP, *job]) as driver:
        try:
            wait_for(lambda: Path("freed").exists(), of=driver)
            family = [worker_pid(), *descendants(worker_pid())]
        finally:
            driver.kill()
    wait_for(lambda: not any(map(running, family)))


def test_splits_never_share_a_prompt():
    rows = [{"prompt": f"Task {n % 60}", "answer": n, "mark": str(n)} for n in range(100)]
    for given in ({"train": rows}, {"eval": rows}, {"train": rows, "eval": rows}, {"train": rows, "eval": rows[:9]}):
        splits = share_out(given, 0.2)
        train, held_out = ({task.prompt for task in tasks} for tasks in (splits.train, splits.held_out))
        assert train and held_out and len(train) + len(held_out) == len(train | held_out) == 60
