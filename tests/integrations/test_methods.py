"""loop_agent, memory_agent and expert_router, with scripted models. The figures are those of the papers' specs."""

import runpy
import time
from collections import Counter

import pytest
from endpoint import Raw, StandIn, completion
from helpers import ROOT, data, play, summary, tool_call, write, write_rows

from rlexp import Resources, UserError, assert_sound
from rlexp.core.chat_models import cost_of
from rlexp.core.models import Model
from rlexp.core.records import Charge, Columns, Episode, Group, Task
from rlexp.integrations.methods.loop import stops
from rlexp.models.chat import ChatFormat
from rlexp.models.endpoint.settings import Served
from rlexp.plan.overrides import load_settings
from rlexp.rollout.metrics import episode_means
from rlexp.training.credit import Rollout, assign
from rlexp.training.rows import make_rows
from rlexp.training.trainer import Trainer


def served(server, *names):
    return [f"models.{name}={{base_url:'{server.url}',name:{name},retries:0}}" for name in names]


def flow(tool="python", stop_at=2):
    def reply(prompt):
        if "Plan step" in prompt:
            return f"Context: none\n**Goal:** add\nTool: {tool}"
        if "Is that enough" in prompt:
            return "Verdict: STOP" if prompt.count("Result:") >= stop_at else "Do not stop.\nVerdict: CONTINUE"
        return "```python\nprint(6 * 7)\n```" if "reaches the goal" in prompt else "It is 42."

    return reply


def trained_calls(group, overrides):
    trainer = load_settings(overrides).trainer.model_copy(update={"advantage": "reinforce", "kl": 0.1})
    rows = make_rows([group], trainer, 64)
    calls = {tuple(call.prompt_ids + call.ids): call for episode in group.episodes for call in episode.calls}
    found = [calls[tuple(row.ids)] for row in rows]
    assert [[row.ids[place] for place in row.positions] for row in rows] == [call.ids for call in found]
    return Counter(call.role for call in found)


def test_the_loop_trains_only_its_planner_and_starts_each_rollout_anew(tiny, bubblewrap):
    job = [f"model.name={tiny}", "agent=loop_agent"]
    (group,) = play(job, flow(), size=2)
    for episode in group.episodes:
        assert [call.role for call in episode.calls] == [
            "analyst",
            *["planner", "executor", "verifier"] * 2,
            "generator",
        ]
        assert episode.calls[-1].messages[0]["content"].count("Result: 42") == 2
        assert "Result" not in episode.calls[1].messages[0]["content"] and episode.response == "It is 42."
    assert trained_calls(group, job) == {"planner": 4}
    assert trained_calls(group, [*job, "trainer.roles=[verifier,generator]"]) == {"verifier": 4, "generator": 2}


def test_an_unknown_tool_uses_up_its_step_and_the_limit_still_gives_an_answer(tiny):
    job = [f"model.name={tiny}", "agent=loop_agent", "agent.tools=[ask]", "agent.max_steps=3"]
    (group,) = play(job, flow("magic", stop_at=9))
    (episode,) = group.episodes
    assert (trained_calls(group, job), episode.response, episode.status) == ({"planner": 3}, "It is 42.", "ok")
    assert episode.calls[-1].messages[0]["content"].count("Error: the plan names none") == 3


@pytest.mark.parametrize(("verdict", "expected"), [("STOP", 1), ("**Verdict:** stop.", 1), ("Don't stop", 0), ("?", 0)])
def test_verdicts(verdict, expected):
    assert stops(verdict) == expected


def test_another_model_plays_a_role_and_its_failure_is_no_reward(tiny):
    job = [f"model.name={tiny}", "agent=loop_agent", "agent.tools=[ask]", "agent.models={verifier:other}"]
    with StandIn(lambda body: "STOP") as server:
        ((episode,),) = (group.episodes for group in play([*job, *served(server, "other")], flow("ask")))
        assert [(call.ids, call.text) for call in episode.calls if call.role == "verifier"] == [([], "STOP")]
        server.reply = lambda body: Raw(503, "down")
        ((episode,),) = (group.episodes for group in play([*job, *served(server, "other")], flow("ask")))
    assert (episode.score, episode.unscored_fate) == (None, "unavailable") and "models.other failed" in episode.error


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("agent.models={planner:m} models.m.name=x", "cannot be trained"),
        ("agent.models={verifer:m} models.m.name=x", "Did you mean verifier"),
        ("agent.models={verifier:m}", "names no entry"),
        ("trainer.roles=[policy]", "has no role policy"),
        ("agent.prompts.plan=x", "Did you mean planner"),
        ("agent=expert_router agent.experts={a:{modle:m}}", "agent.experts.a.modle: .* Did you mean model"),
    ],
)
def test_mistakes(words, cause):
    with pytest.raises(UserError, match=cause):
        load_settings([*["agent=loop_agent"] * ("agent=" not in words), *words.split()])


def test_an_empty_document_is_refused():
    rows = write_rows("rows.jsonl", [{"question": "?", "answer": "!", "context": None}])
    with pytest.raises(UserError, match="context is empty"):
        load_settings(["env=long_qa", f"env.path={rows}"]).env.tasks("train")


def test_a_weight_that_cannot_act_gives_a_warning(rlexp, toy):
    job = [word for word in toy if not word.startswith("reward")]
    done = rlexp(*job, "trainer.steps=1", "reward=preference", "reward.weights.cost=1", "reward.uses.smal=1")
    assert "weights smal, cost, which none" in done.err


def test_list_and_show_describe_the_methods(rlexp):
    assert all(
        f"arXiv {number}" in rlexp("list", "agents").out for number in ("2510.05592", "2507.02259", "2511.21689")
    )
    assert "planner (trained)" in rlexp("show", "loop_agent").out


@pytest.mark.parametrize(("tokens", "chunks"), [(12_000, [5000, 5000, 2000]), (10_000, [5000, 5000])])
def test_the_memory_is_replaced_after_each_chunk_and_every_turn_is_trained(tiny, tokens, chunks):
    write_rows(
        "rows.jsonl",
        [{"question": f"Where {n}?", "answer": "new york", "context": "§" * (tokens // 2)} for n in range(2)],
    )
    job = [f"model.name={tiny}", "env=long_qa", "env.path=rows.jsonl", "agent=memory_agent", "agent.memory_tokens=9"]
    answers = iter(["\\boxed{New York}", "\\boxed{New York City}", "New York", "\\boxed{\\text{new  york}}"])

    def reply(prompt):
        return (
            f"memory {prompt.count('§') // 1000 + 3 * ('memory' in prompt)} and more"
            if "§" in prompt
            else next(answers)
        )

    (group,) = play(job, reply, size=4)
    prompts = [call.messages[0]["content"] for call in group.episodes[0].calls]
    assert [2 * prompt.count("§") for prompt in prompts] == [*chunks, 0]
    assert "memory 2" in prompts[1] and "memory 5" in prompts[2] and "memory 2" not in prompts[2]
    rows = make_rows([group], Trainer(advantage_scale="none"), 64)
    assert Counter(group.rewards) == {0: 2, 1: 2} and {episode.status for episode in group.episodes} == {"ok"}
    assert [row.advantages[0] for row in rows] == [r - 0.5 for r in group.rewards for _ in range(len(chunks) + 1)]


@pytest.mark.parametrize("size", [1, 3, 50])
def test_pieces_lose_no_character(smol, size):
    chat, text = ChatFormat(Model(name=smol)), "Un café 🙂, s'il vous plaît. 日本語" + " " * 900 + "word " * 200
    pieces = list(chat.pieces(text, size))
    assert "".join(pieces) == text and max(len(chat.encode(piece)) for piece in pieces) <= size + 3


def test_a_haystack_has_its_own_paragraphs_among_the_chosen_number(tiny):
    job = [f"model.name={tiny}", "env=long_qa", f"env.path={data('hotpotqa/dev_distractor.jsonl')}"]
    (group,) = play([*job, "env.paragraphs=40", "agent=memory_agent", "agent.prompts.read={chunk}"], lambda _: "-")
    (episode,) = group.episodes
    document = "".join(call.messages[0]["content"] for call in episode.calls[:-1])
    assert "Document 40:" in document and "Document 41:" not in document
    assert all("".join(sentences) in document for _, sentences in episode.task.columns["context"])
    assert_sound(*job[1:], "env.paragraphs=20", "env.answer_in_prompt=true")


@pytest.mark.parametrize("kind", ["single", "multikey", "multivalue", "multiquery", "vt", "fwe"])
def test_needles_are_in_the_document_and_the_environment_is_sound(tiny, kind):
    job = ["env=needle", f"env.kind={kind}", "env.sentences=48"]
    (group,) = play([f"model.name={tiny}", *job, "agent=memory_agent"], lambda _: "-")
    assert all(answer in group.episodes[0].calls[0].messages[0]["content"] for answer in group.episodes[0].task.answer)
    if kind in ("multivalue", "vt"):
        assert_sound(*job, "check.tasks=8")


def test_the_preference_is_scaled_within_the_group(loop):
    settings = load_settings(["reward=preference", "reward.weights={cost:0.5,latency:0.25}", "reward.uses.small=0.2"])
    reward, episodes = settings.reward, []
    loop.run(reward.setup(Resources(env=settings.env, sandbox=settings.sandbox)))
    for right, cost, latency, small in (
        (1, 0.1, 30, 0),
        (1, 0.02, 10, 1),
        (0, 0.01, 5, 1),
        (1, 0.04, 20, 2),
        (1, 0.2, 10, 0),
    ):
        ledger = [Charge(name="any", dollars=cost, seconds=latency), *[Charge(name="small")] * small]
        episodes.append(episode := Episode(task=Task(prompt="?", answer=1), response=str(right), ledger=ledger))
        episode.score = loop.run(reward.score(episode))
    for episode, score in zip(episodes, loop.run(reward.score_group(Group(episodes=episodes[:4]))), strict=False):
        episode.score = score
    group = Group(episodes=episodes[:4])
    assert group.rewards == pytest.approx([1, 1.7444, 0, 1.6333], abs=1e-4)
    advantages = assign([[Rollout(e, e.score.value, [None]) for e in group.episodes]], Trainer(advantage_std="sample"))
    assert [a for (a,) in advantages[0]] == pytest.approx([-0.1181, 0.8126, -1.3682, 0.6737], abs=1e-4)
    assert loop.run(reward.score_group(Group(episodes=episodes[:4], split="eval"))) == [e.score for e in episodes[:4]]
    episodes[0].task = Task(prompt="?", columns=Columns({"pref_vec": '{"small": 1, "cost": null}'}))
    assert [score.value for score in loop.run(reward.score_group(group))] == [0, 0.5, 0, 1]
    reward.form = "episode"
    assert [loop.run(reward.score(episodes[n])).value for n in (1, 4, 2)] == pytest.approx([0.88, 0.2, 0])
    prices = Served(base_url="http://127.0.0.1", name="m", input_price=1.25, output_price=10)
    assert cost_of(prices, 2000, 500) == pytest.approx(0.0075)


def test_the_router_searches_computes_and_has_an_expert_answer(tiny, bubblewrap):
    write("corpus/gulls.txt", "A gull lays three eggs.")
    write("corpus/tides.md", "The tide turns twice a day.")
    tools = "agent.tools=[search,enhance_reasoning,answer]"
    job = [
        f"model.name={tiny}",
        "agent=expert_router",
        tools,
        "retrieval.corpus=corpus",
        "models.dear.input_price=1000",
        "agent.search_price=0.5",
        "agent.python_price=2",
        "agent.output_price=1e6",
    ]

    def route(prompt):
        both = tool_call("enhance_reasoning", model="cheap") + tool_call("search", model="cheap")
        return tool_call("answer", model="dear") if "Output" in prompt else both + tool_call("search", model="dear")

    def expert(body):
        asked = body["messages"][0]["content"]
        return "gull" if "search query" in asked else "```python\nprint(6 * 7)\n```" if "code block" in asked else asked

    with StandIn(expert) as server:
        (group,) = play([*served(server, "cheap", "dear"), *job], route)
    (episode,) = group.episodes
    assert "three eggs" in episode.response and "Output: 42" in episode.response and "tide" not in episode.response
    own, paid = [call.tokens for call in episode.calls if call.ids], episode.ledger[4].seconds * 2
    assert [(one.name, one.dollars) for one in episode.ledger] == [
        ("router", own[0]), ("cheap", 0), ("search", 0.5), ("cheap", 0), ("python", paid),
        ("router", own[1]), ("dear", 0.01),
    ]  # fmt: skip
    assert all(one.seconds > 0 for one in episode.ledger if one.name != "router")
    assert len(make_rows([group], Trainer(kl=0.1), 64)) == 2
    metrics = episode_means([episode])
    assert (metrics["ledger/uses/cheap"], metrics["ledger/dollars"]) == (2, pytest.approx(sum(own) + paid + 0.51))


def routed(tiny, server, *more, size=1):
    job = [f"model.name={tiny}", "agent=expert_router", *served(server, "one"), *more]
    return play(job, lambda _: tool_call("answer", model="one"), size=size)[0].episodes


def test_latency_leaves_out_the_wait_in_our_own_queue(tiny):
    with StandIn(lambda body: time.sleep(0.1) or "7") as server:
        episodes = routed(tiny, server, "models.one.concurrency=1", size=8)
    assert sum(episode.latency for episode in episodes) < 1.5 * max(episode.seconds for episode in episodes)


def test_an_expert_that_gives_no_answer_or_no_count_is_no_zero(tiny):
    with StandIn(lambda body: completion("", finish="length")) as server:
        assert routed(tiny, server)[0].status == "unavailable"
        server.reply = lambda body: completion("7", usage=False)
        with pytest.raises(UserError, match="counts no tokens"):
            routed(tiny, server, "models.one.input_price=1")


def test_a_resumed_evaluation_tries_the_unavailable_again(rlexp, tiny):
    replies = iter([Raw(503, "down")])
    with StandIn(lambda body: next(replies, "7")) as server:
        job = [f"model.name={tiny}", "agent=loop_agent", "agent.tools=[ask]", "agent.max_steps=1", "eval.tasks=2"]
        more = ["agent.models={generator:m}", "sampler.max_tokens=2", "output_dir=run", *served(server, "m")]
        assert "A resume tries the errors again" in rlexp("eval", *job, *more).out
        assert (rlexp("resume=run").status, summary()["episodes"]) == (0, {"evaluated": 2})


def test_a_failing_retriever_is_a_fate(tiny):
    with StandIn(lambda body: Raw(503, "down")) as server:
        remote = [f"retrieval.url={server.url}/chat/completions", "retrieval.retries=0"]
        (group,) = play([f"model.name={tiny}", "agent=loop_agent", "agent.tools=[search]", *remote], flow("search"))
    assert (group.episodes[0].score, group.episodes[0].unscored_fate) == (None, "unavailable")


@pytest.mark.parametrize(
    ("words", "cause"),
    [("env=needle", "cannot use the environment's `document`"), ("env.max_turns=5", "Set env.max_turns=42")],
)
def test_the_loop_refuses_what_it_could_only_fail(tiny, words, cause):
    with pytest.raises(UserError, match=cause):
        play([f"model.name={tiny}", "agent=loop_agent", "agent.tools=[ask]", words], flow("ask"))


def test_a_method_that_a_limit_stops_has_no_answer(tiny):
    job = ["env=needle", "agent=memory_agent", "agent.chunk_tokens=9", "env.max_turns=2", "env.on_limit=score"]
    (group,) = play([f"model.name={tiny}", *job], lambda _: "\\boxed{1}")
    assert (group.episodes[0].status, group.episodes[0].response) == ("max_turns", "")


def test_one_question_of_two_documents_is_two_tasks_and_the_default_agent_reads_them(tiny):
    write_rows("rows.jsonl", [{"question": "Who?", "answer": "A&B", "context": f"Text {n}"} for n in range(3)])
    groups = play([f"model.name={tiny}", "env=long_qa", "env.path=rows.jsonl"], lambda _: "\\boxed{A\\&B}", tasks=2)
    assert [group.rewards for group in groups] == [[1], [1]]
    assert len({group.episodes[0].calls[0].messages[0]["content"] for group in groups}) == 2


def test_the_papers_filter_drops_a_group_that_hardly_varies():
    keep = runpy.run_path(str(ROOT / "experiments/expert_router.py"))["keep"]
    assert list(map(keep, ([0, 0.14], [0, 0.15], [1]))) == [False, True, False]
