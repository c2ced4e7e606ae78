import itertools
import json
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path
from statistics import fmean

import pytest
from endpoint import PROMPT_TOKENS, REPLY_TOKENS, Raw, StandIn, completion
from helpers import RLEXP, assert_counts_add_up, lines, snapshot, summary, wait_for, write, write_rows

from rlexp.models.endpoint import client
from rlexp.models.endpoint.replies import retry_after
from rlexp.plan.overrides import load_settings
from rlexp.runs.scores import Sample, results
from rlexp.runs.stats import estimate

KEY = "an-unusual-key-of-no-known-shape"


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with StandIn(lambda body: Raw(404)) as nowhere:  # so that no test can reach the default address
        monkeypatch.setenv("OPENAI_BASE_URL", nowhere.url)
        yield


def job(server, prompts, *more):
    write_rows("tasks.jsonl", [{"prompt": prompt, "answer": "yes"} for prompt in prompts])
    return [*served(server), "env=dataset", "env.path=tasks.jsonl", *more]


def served(server):
    return ["sampler=openai", f"sampler.base_url={server.url}", "model.name=m", "output_dir=run"]


def asked(body):
    return body["messages"][-1]["content"]


def test_parts_say_that_they_leave_out_a_forfeit(rlexp):
    with StandIn(lambda body: completion("yes", asked(body))) as server:
        done = rlexp("eval", *job(server, ["stop", "length"], "reward=weighted", "reward.terms.verifier.weight=1"))
    assert "part verifier  1.000\n  The parts leave out episodes that earned 0" in done.out, done.out + done.err


def test_a_troubled_server_gives_the_right_totals(rlexp):
    tries = Counter()
    troubles = {
        "429": Raw(429, "slow down", {"Retry-After": "0"}),
        "500": Raw(500, "Context size has been exceeded."),
        "no body": Raw(200, ""),
        "no choices": Raw(200, '{"choices": []}'),
        "torn": Raw(200, '{"choi', missing=50),
    }
    always = {
        "down": Raw(503, "down"),
        "filtered": completion("", "content_filter"),
        "long": Raw(400, '{"error": {"message": "This model\'s maximum context length is 8 tokens"}}'),
        "empty": completion(None),
        "cut": completion("yes", "length"),
        "unmetered": completion("yes", usage=False),
    }

    def reply(body):
        tries[asked(body)] += 1
        return always.get(asked(body)) or (troubles[asked(body)] if tries[asked(body)] < 3 else "yes")

    prices = ["sampler.input_price=1000", "sampler.output_price=10000", "sampler.retries=2"]
    with StandIn(reply) as server:
        done = rlexp("eval", *job(server, [*troubles, *always], *prices))
    assert done.status == 0, done.err
    found = summary()["results"]["dataset"]
    assert (found["tasks"], found["episodes"], found["errors"], found["cut_off"]) == (11, 11, 3, 1)
    assert found["scores"]["reward"]["mean"] == 6 / 8 == summary()["eval"]["after"]
    assert found["errors_as_wrong"]["reward"]["mean"] == 6 / 11
    assert summary()["usage"]["sampler"] == {
        "requests": 9,
        "retries": 12,
        "prompt_tokens": 8 * PROMPT_TOKENS,
        "reply_tokens": 8 * REPLY_TOKENS,
        "unmetered": 1,
        "cost": pytest.approx(8 * 0.04),
    }
    statuses = {line["prompt"][0]["content"]: line["status"] for line in lines("run/episodes/eval.jsonl")}
    assert [statuses[name] for name in always] == ["error", "error", "too_long", "ok", "truncated", "ok"]
    assert "0.750" in done.out and "0.545" in done.out
    assert_counts_add_up()

    with StandIn(lambda body: "yes") as mended:
        assert rlexp("resume=run", f"sampler.base_url={mended.url}").status == 0
    assert sorted(map(asked, mended.requests)) == ["down", "filtered"]
    assert summary()["usage"]["sampler"]["requests"] == 11
    assert_counts_add_up()


def test_concurrency_is_bounded_and_retry_after_holds_everyone_back(rlexp):
    first = iter([Raw(429, "", {"Retry-After": "0.4"})])
    with StandIn(lambda body: next(first, None) or time.sleep(0.05) or "yes") as server:
        assert rlexp("eval", *job(server, map(str, range(12)), "sampler.concurrency=3")).status == 0
    assert server.most_open <= 3 and len(server.requests) == 13
    assert sum(at < server.times[0] + 0.4 for at in server.times) <= 5
    assert retry_after({"Retry-After": formatdate(time.time() + 100, usegmt=True)}) == pytest.approx(100, abs=5)
    assert retry_after({"Retry-After": "soon"}) is retry_after({"Retry-After": "nan"}) is None


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (Raw(401, f"Incorrect API key provided: {KEY}"), 2, "sampler.api_key_env"),
        (Raw(404, "no such model"), 2, "model.name=m"),
        (Raw(429, '{"error": {"code": "insufficient_quota"}}'), 1, "out of credit"),
        (Raw(429, "", {"Retry-After": "86400"}), 1, "sampler.max_wait"),
        (Raw(400, f"bad field, {KEY}"), 1, "sampler.extra_body"),
    ],
)
def test_a_hopeless_server_stops_the_run_and_the_key_is_written_nowhere(rlexp, answer, status, words):
    with StandIn(lambda body: answer) as server:
        done = rlexp("eval", *job(server, map(str, range(200))), "sampler.api_key_env=OPENAI_API_KEY")
    assert (done.status, summary()["status"]) == (status, "failed") and words in done.err
    assert set(server.keys) == {f"Bearer {KEY}"} and len(server.requests) < 100
    assert KEY not in done.out + done.err
    assert not any(KEY.encode() in content for content in snapshot("run").values())


def test_an_oversized_response_is_an_error(rlexp):
    with StandIn(lambda body: Raw(body=" " * (65 << 20)) if asked(body) == "big" else "yes") as server:
        rlexp("eval", *job(server, ["big", "small"]))
    found = {line["reward"]: str(line) for line in lines("run/episodes/eval.jsonl")}
    assert set(found) == {1, None} and "over 64 MB. Check sampler.base_url" in found[None]


@pytest.mark.parametrize("count", [5, "all"])
def test_a_mistake_in_tasks_is_explained(rlexp, count):
    body = "    def tasks(self, split): return {'eval': []}[split]\n    def verify(self, episode): return 0\n"
    write("mine.py", f"import rlexp\nclass Mine(rlexp.Environment):\n{body}")
    done = rlexp("datagen", "sampler=openai", "model.name=m", "env=mine.py:Mine", f"datagen.tasks={count}")
    assert done.status == 2 and "tasks('train') raised KeyError" in done.err


def test_too_many_tasks_or_rows_are_refused(rlexp):
    write("rows.csv", "prompt,answer,response\n" + "a,b,c\n" * 1_050_000)
    for words in (
        ["score", "env=math", "input=rows.csv"],
        ["datagen", "sampler=openai", "model.name=m", "datagen.tasks=all", "env=dataset", "env.path=rows.csv"],
    ):
        done = rlexp(*words)
        assert done.status == 2 and "1,000,000" in done.err, done.err


def test_a_key_in_the_config_is_refused_without_being_shown(rlexp):
    for key in ("sampler.api_key", "models.judge.api_key", "sampler.api_key_env"):
        done = rlexp("eval", "sampler=openai", f"{key}={KEY}")
        assert done.status == 2 and "environment variable" in done.err and KEY not in done.err
    done = rlexp("eval", "sampler=openai", "sampler.base_url=http://127.0.0.1/v1?key=abcdefgh1234")
    assert done.status == 2 and "abcdefgh" not in done.err


def test_a_judges_key_stays_out_of_a_training_run_and_mlflow(rlexp, tiny, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    answers = itertools.cycle([Raw(400, f"no, {KEY}"), f"I was given {KEY}"])
    with StandIn(lambda body: next(answers)) as server:
        judge = ["reward=judge", f"models.judge.base_url={server.url}", "models.judge.name=j", "env.on_limit=score"]
        small = ["trainer.steps=1", "trainer.tasks_per_step=1", "trainer.group_size=4", "eval.tasks=0"]
        done = rlexp(f"model.name={tiny}", *judge, *small, "models.judge.api_key_env=OPENAI_API_KEY", "output_dir=run")
    assert set(server.keys) == {f"Bearer {KEY}"} and summary()["usage"]["models.judge"]["requests"]
    stored = [*snapshot(".").values(), (tmp_path_factory.getbasetemp() / "mlflow.db").read_bytes()]
    assert b"models.judge.api_key_env" in stored[-1]
    assert KEY not in done.out + done.err and not any(KEY.encode() in content for content in stored)


def test_training_refuses_a_sampler_without_ids(rlexp):
    done = rlexp("sampler=openai")
    assert done.status == 2 and "no token ids" in done.err


def test_the_request_has_what_was_set(rlexp):
    def reply(body):
        refusal = Raw(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return refusal if "max_tokens" in body else completion("yes", reasoning_content="no?")

    options = ["sampler.temperature=0", "sampler.max_tokens=7", "sampler.extra_body={top_p:0.5,seed:null}"]
    with StandIn(reply) as server:
        assert rlexp("eval", *job(server, ["a"], *options, "sampler.api_key_env=null")).status == 0
    expected = {"model": "m", "max_completion_tokens": 7, "temperature": 0, "top_p": 0.5}
    assert server.requests[-1] == expected | {"messages": [{"role": "user", "content": "a"}]}
    (line,) = lines("run/episodes/eval.jsonl")
    assert (line["reward"], line["tokens"], server.keys[-1]) == (1, REPLY_TOKENS, None)
    assert "no?" in line["calls"][0]["text"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_resume_pays_for_no_sample_twice(rlexp, how):
    count, go_on = itertools.count(1), threading.Event()

    def reply(body):
        if next(count) > 10:
            go_on.wait(60)
        return "yes" if body["seed"] % 2 else "no"

    with StandIn(reply) as server:
        words = job(server, map(str, range(8)), "eval.samples=4", "sampler.concurrency=3")
        with subprocess.Popen([*RLEXP, "eval", *words], stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda: len(server.requests) == 13, of=process)
            os.kill(process.pid, how)
            while how == signal.SIGINT and "already paid for" not in (said := process.stderr.readline()):
                assert said
            if how == signal.SIGKILL:
                process.wait(60)
            go_on.set()
            assert process.wait(60) != 0
        assert rlexp("eval", "resume=run").status == 0
    seeds = [body["seed"] for body in server.requests]
    assert len(set(seeds)) == 32 and len(seeds) == 32 + 3 * (how == signal.SIGKILL)  # those that were under way
    assert summary()["eval"]["after"] == fmean(seed % 2 for seed in set(seeds))
    assert summary()["usage"]["sampler"]["reply_tokens"] == 32 * REPLY_TOKENS
    assert_counts_add_up()


def test_a_resume_refuses_other_tasks_or_settings(rlexp):
    with StandIn(lambda body: Raw(400, "no") if asked(body) == "b" else "yes") as server:
        assert rlexp("eval", *job(server, "ab")).status == 0
        assert "cannot change sampler.temperature" in rlexp("resume=run", "sampler.temperature=0.5").err
        job(server, "ac")
        assert "tasks of dataset have changed" in rlexp("resume=run").err
    assert len(lines("run/episodes/eval.jsonl")) == 2


def test_a_list_scores_each_as_if_alone(rlexp):
    write_rows("own.jsonl", [{"prompt": str(n), "answer": "yes"} for n in range(5)])
    with StandIn(lambda body: "yes") as server:
        done = rlexp("eval", *served(server), "eval.envs=[{env:arithmetic,tasks:3},{env:dataset,path:own.jsonl}]")
    assert done.status == 0, done.err
    found = {name: (one["tasks"], one["scores"]["reward"]["mean"]) for name, one in summary()["results"].items()}
    assert found == {"arithmetic": (3, 0), "own": (5, 1)}
    assert Counter(body["max_tokens"] for body in server.requests) == {12: 3, 512: 5}
    entry = load_settings(["env=harbor", "eval.envs=[countdown]", "agent=react"], command="eval").eval_envs[0]
    assert (type(entry.agent).__name__, entry.agent.timeout, entry.eval_options.max_tokens) == ("React", 3600, 512)
    both = load_settings(["env=lean", "eval.envs=[countdown]"], command="eval")
    assert not both.run.eval.only_envs


def test_scores_agree_with_counting_every_subset():
    rng = random.Random(0)
    tasks = [[rng.choice("abc") for _ in range(5)] for _ in range(30)]
    found = results([[Sample(reward=float(x == "a"), correct=x == "a", answer=x) for x in own] for own in tasks], 5)[
        "scores"
    ]
    for k, (name, rule) in itertools.product((2, 4, 5), {"pass@": any, "pass^": all}.items()):
        counted = fmean(rule(x == "a" for x in some) for own in tasks for some in itertools.combinations(own, k))
        assert found[f"{name}{k}"]["mean"] == pytest.approx(counted)
    three = results([[Sample(reward=reward, correct=bool(reward)) for reward in (1, 1, 1, 0)]], 4)["scores"]
    assert [three[name]["mean"] for name in ("pass@1", "pass^2", "pass^4")] == [0.75, 0.5, 0]
    votes = [
        [Sample(reward=0, correct=x == "a", answer=x.strip()) for x in own] for own in ("aab", "abc", "a  ", "bba")
    ]
    assert results(votes, 3)["scores"]["maj@3"]["mean"] == pytest.approx((1 + 1 / 3 + 1 + 0) / 4)
    torn = results([[Sample(reward=1, correct=True), Sample(reward=None)], [Sample(reward=0, correct=False)] * 2], 2)
    assert torn["scores"]["pass@2"]["mean"] == torn["errors_as_wrong"]["pass@2"]["mean"] == 0.5
    assert list(results([[Sample(reward=0.4)], [Sample(reward=-2)]], 1)["scores"]) == ["reward"]
    assert results([[Sample(reward=-2)], [Sample(reward=None)]], 1)["errors_as_wrong"]["reward"]["mean"] == -2


def test_intervals_agree_with_scipy():
    from scipy import stats

    for right in (0, 7, 30):
        found, theirs = estimate([1] * right + [0] * (30 - right)), stats.binomtest(right, 30)
        assert (found.low, found.high) == pytest.approx(tuple(theirs.proportion_ci(method="wilson")))
    found = estimate(values := [0.5, 2, 3, 1])
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


TOOLS = """
    def double(n: int) -> int:
        "Twice n."
        return 2 * n
"""


def use_a_tool(body):
    if body["messages"][-1]["role"] == "tool":
        return "yes" if body["seed"] % 2 else "no \x1b[2J"
    call = {"id": "c", "function": {"name": "double", "arguments": json.dumps({"n": 2 + body["seed"] % 2})}}
    return completion(None, "tool_calls", tool_calls=[call])


def test_rollout_prints_turns_as_text(rlexp):
    write("tools.py", TOOLS)
    with StandIn(use_a_tool) as server:
        done = rlexp("rollout", *job(server, "abcdefgh", "env.tools=[tools.py:double]"))
    assert done.status == 0 and len(episodes := lines("run/episodes/eval.jsonl")) == 8
    assert 'calls: double({"n": 2})' in done.out and "tool: 4" in done.out
    assert "\x1b" not in done.out and "\\x1b[2J" in done.out
    assert json.loads(episodes[0]["calls"][0]["tool_calls"])[0]["name"] == "double"


def test_an_agent_of_the_users_reaches_the_endpoint_through_the_gateway(rlexp):
    write(
        "mine.py",
        """
        import json, urllib.request

        def solve(task, base_url):
            body = json.dumps({"model": "any", "messages": task.messages}).encode()
            reply = json.load(urllib.request.urlopen(base_url + "/chat/completions", body))
            return reply["choices"][0]["message"]["content"]
        """,
    )
    with StandIn(lambda body: "yes") as server:
        assert rlexp("eval", *job(server, "ab", "agent=mine.py:solve")).status == 0
    assert summary()["eval"]["after"] == 1 and {body["model"] for body in server.requests} == {"m"}


def test_datagen_keeps_the_best_distinct_training_episodes(rlexp):
    replies = {"a": ["yes", "yes", "Yes.", "no"], "b": ["no"] * 4, "c": ["yes"] * 4, "held": ["yes"] * 4}
    replies["d"] = [completion("yes", "length"), Raw(400, "no"), "no", "no"]
    write_rows("held.jsonl", [{"prompt": "held", "answer": "yes"}])
    options = ["env.eval_path=held.jsonl", "datagen.best=3", "datagen.pairs=9", "datagen.tasks=all"]
    with StandIn(lambda body: replies[asked(body)].pop()) as server:
        assert rlexp("datagen", *job(server, list(replies), *options)).status == 0

    def said(file, *keys):
        return sorted(tuple(row[key][0]["content"] for key in ("prompt", *keys)) for row in lines(file))

    assert said("run/sft.jsonl", "completion") == [("a", "Yes."), ("a", "yes"), ("c", "yes")]
    assert said("run/preferences.jsonl", "chosen", "rejected") == [("a", "Yes.", "no"), ("a", "yes", "no")]


def test_datagen_options_can_change_without_a_new_request(rlexp):
    write("grade.py", "def score(response):\n    return float(response)")
    replies = ["0.1", "0.9", "0.5", "0.7"]
    with StandIn(lambda body: replies.pop()) as server:
        failed = rlexp("datagen", *job(server, "a", "env.holdout=0", "reward=grade.py:score"))
    assert failed.status == 1 and "datagen.threshold" in failed.err
    options = ["datagen.threshold=0.5", "datagen.best=2", "datagen.margin=0.5", "datagen.pairs=9"]
    assert rlexp("resume=run", *options).status == 0
    assert [row["reward"] for row in lines("run/sft.jsonl")] == [0.9, 0.7]
    assert [(row["reward"], row["rejected_reward"]) for row in lines("run/preferences.jsonl")] == [
        (0.9, 0.1),
        (0.7, 0.1),
    ]
    assert summary()["usage"]["sampler"]["requests"] == 4
    assert_counts_add_up()


def test_a_server_that_dies_halfway_ends_the_run(rlexp):
    first = iter(["yes"])
    with StandIn(lambda body: next(first, Raw(503))) as server:
        done = rlexp("eval", *job(server, map(str, range(200)), "sampler.retries=0"))
    assert (done.status, summary()["eval"]["after"]) == (1, None) and len(server.requests) < 100


def test_stops_and_malformed_calls_are_treated_as_with_a_sampler(rlexp):
    write("tools.py", TOOLS)
    broken = completion(None, "tool_calls", tool_calls=[{"function": {"name": "double", "arguments": '{"n":'}}])
    answers = iter([completion("ye", "cancelled"), broken, completion("yes and more", "length")])
    with StandIn(lambda body: next(answers)) as server:
        options = ["env.tools=[tools.py:double]", "sampler.stop=s", "sampler.keep_stop=true"]
        assert rlexp("eval", *job(server, "a", *options)).status == 0
    assert summary()["eval"]["after"] == 1 and "not a JSON object" in asked(server.requests[-1])
    assert [message["role"] for message in server.requests[-1]["messages"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("tools", [False, True])
def test_trls_trainers_take_a_step_on_datagens_files(rlexp, tiny, tools):
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
    from trl.chat_template_utils import qwen3_chat_template

    write("tools.py", TOOLS)
    with StandIn(use_a_tool if tools else lambda body: ["yes", "no"][body["seed"] % 2]) as server:
        assert rlexp("datagen", *job(server, "abcdef", *["env.tools=[tools.py:double]"] * tools)).status == 0
    options = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    for kind, config, file in ((SFTTrainer, SFTConfig, "sft"), (DPOTrainer, DPOConfig, "preferences")):
        tokenizer = AutoTokenizer.from_pretrained(tiny)
        tokenizer.chat_template = qwen3_chat_template if tools else tokenizer.chat_template
        rows = load_dataset("json", data_files=f"run/{file}.jsonl", split="train", cache_dir="cache")
        trainer = kind(tiny, args=config("out", **options), train_dataset=rows, processing_class=tokenizer)
        assert trainer.train().training_loss > 0
        texts = [tokenizer.decode(row.get("input_ids") or row["prompt_ids"]) for row in trainer.train_dataset]
        assert all(("Twice n." in text) == tools for text in texts)
    done = rlexp(
        "trainer=sft",
        "trainer.data=run/sft.jsonl",
        f"model.name={tiny}",
        "trainer.steps=1",
        "eval.tasks=0",
        "tracker=none",
        "output_dir=sft",
    )
    assert done.status == 0, done.err
    trained = {line["response"] for line in lines("sft/episodes/train.jsonl")}
    assert "yes" in trained and any("<tool_call>" in text for text in trained) == tools


def test_sft_has_the_models_own_loss_and_leaves_held_out_rows_out(rlexp, tiny, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from rlexp.models.local import LocalSampler

    write_rows("tasks.jsonl", [{"prompt": "other", "answer": "ok"}])
    write_rows("held.jsonl", [{"prompt": "held", "answer": "ok"}])
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["p", "ok", "q", "ok"], strict=True)
    ]
    write_rows("sft.jsonl", [{"messages": turns}, {"prompt": "Held", "completion": "leak"}])
    env = ["env=dataset", "env.path=tasks.jsonl", "env.eval_path=held.jsonl", "sampler.max_tokens=8"]
    sft = ["trainer=sft", "trainer.data=sft.jsonl", "trainer.steps=30", "trainer.lr=2e-2", "trainer.tasks_per_step=2"]
    done = rlexp(
        *env,
        *sft,
        f"model.name={tiny}",
        "sampler.temperature=0",
        "checkpoint.keep=all",
        "tracker=none",
        "output_dir=run",
    )
    assert done.status == 0, done.err
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    pieces = [
        tokenizer.encode(text, add_special_tokens=False)
        for text in ("<s><u>p<end>\n<a>", "ok<end>", "\n<u>q<end>\n<a>", "ok<end>")
    ]
    labels = [token if place % 2 else -100 for place, piece in enumerate(pieces) for token in piece]
    ids = [token for piece in pieces for token in piece]
    expected = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([ids]), labels=torch.tensor([labels])).loss
    metrics = lines("run/metrics.jsonl")
    assert metrics[0]["loss"] == pytest.approx(expected.item(), rel=1e-4) and "reward/mean" not in metrics[0]
    assert {line["response"] for line in lines("run/episodes/train.jsonl")} == {"ok"}
    assert summary()["eval"] == {"before": 0, "after": 1}

    for name, score in ((tiny, 0), ("run", 1), ("run/checkpoints/step-00000030", 1)):
        assert (
            rlexp("eval", *env, f"model.name={name}", "sampler.temperature=0", f"output_dir=e{len(name)}").status == 0
        )
        assert summary(f"e{len(name)}")["eval"]["after"] == score
    splits = [load_settings([*env, f"model.name={name}"], command="eval").run.eval.split for name in (tiny, "run")]
    assert splits == ["all", "held_out"]
    listed = "eval.envs=[{env:dataset,path:tasks.jsonl},{env:dataset,path:held.jsonl}]"
    entries = load_settings([listed, "model.name=run"], command="eval").eval_envs
    assert [(entry.eval_options.split, bool(entry.env.path)) for entry in entries] == [
        ("held_out", True),
        ("all", False),
    ]

    monkeypatch.setattr(LocalSampler, "sample", None)  # the saved replies must do
    assert rlexp("resume=e3", "eval.threshold=2").status == 0
    assert [summary("e3")["results"]["dataset"]["scores"][key]["mean"] for key in ("reward", "pass@1")] == [1, 0]


def test_the_oracle_needs_no_model_and_a_sweep_ranks_evaluations(rlexp):
    done = rlexp(
        "eval", "-m", "agent=oracle", "model.name=./none", "env=countdown,arithmetic", "eval.tasks=5", "output_dir=run"
    )
    assert done.status == 0, done.err
    assert [entry["mean"] for entry in json.loads(Path("run/results.json").read_text())["ranked"]] == [1, 1]
