"""A user's own rewards, environments and algorithms, with no packaging."""

import os
import subprocess
from pathlib import Path

import pytest
from builders import episode, rows_of
from helpers import RLEXP, assert_counts_add_up, lines, running, summary, wait_for, write, write_rows

from rlexp import UserError
from rlexp.plan.overrides import load_settings

CHAT = [{"role": "user", "content": "Half?"}]


@pytest.fixture
def score(rlexp):
    def scored(source, rows, *overrides, reward="reward=grade.py:fn"):
        write("grade.py", source)
        write_rows("in.jsonl", [{"prompt": "p"} | row for row in rows])
        done = rlexp("score", "env=dataset", reward, "input=in.jsonl", "output_dir=out", *overrides)
        done.lines = lines("out/scores.jsonl") if Path("out/scores.jsonl").exists() else []
        done.rewards = [line["reward"] for line in done.lines]
        return done

    return scored


@pytest.mark.slow
def test_a_csv_and_five_lines_become_an_exported_model(tiny):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    write("tickets.csv", "Prompt,Wanted\n" + "".join(f"Ticket {i},0123456789\n" for i in range(200)))
    reward = """
        def score(completions, Wanted, **columns):
            return [
                float(any(letter in wanted for letter in completion))
                for completion, wanted in zip(completions, Wanted)
            ]
    """
    write("grade.py", reward)
    job = ["env=dataset", "env.path=tickets.csv", "reward=grade.py:score", f"model.name={tiny}", "output_dir=run"]
    options = ["trainer.steps=30", "trainer.lr=1e-2", "sampler.max_tokens=8", "eval.samples=4"]
    subprocess.run([*RLEXP, *job, *options], check=True)
    assert summary()["eval"]["after"] > summary()["eval"]["before"] + 0.3
    Path("grade.py").unlink()
    subprocess.run([*RLEXP, "export", "run", "output_dir=mine"], check=True)
    tokenizer = AutoTokenizer.from_pretrained("mine")
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")

    def share(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        replies = model.generate(**prompt, max_new_tokens=8, do_sample=True, top_k=0, num_return_sequences=200)
        return sum(any(letter in "0123456789" for letter in tokenizer.decode(reply[-8:])) for reply in replies) / 200

    assert share("mine") > share(tiny) + 0.3
    assert "def score" in Path("run/provenance/grade.py").read_text()


def test_trls_own_rewards_work_unchanged(score):
    responses = [r"<think>hm</think>\boxed{0.5}", r"\boxed{\frac{1}{3}}"]
    rows = [{"prompt": CHAT, "solution": r"$\frac{1}{2}$", "response": response} for response in responses]
    terms = ["reward.terms.right.type=trl.rewards:accuracy_reward", "reward.terms.form.weight=0.5"]
    done = score("", rows, *terms, "reward.terms.form.type=trl.rewards:think_format_reward", reward="reward=weighted")
    assert done.rewards == [1.5, 0], done.err
    assert done.lines[0]["parts"] == {"right": 1, "form": 1}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_that_reads_messages_and_gets_text_is_told_the_option(score, workers):
    source, rows = "def fn(completions): return [len(c[0]['content']) for c in completions]", [{"response": "abc"}]
    term = ["reward.terms.own.type=grade.py:fn", f"reward.terms.own.workers={workers}"]
    reason = score(source, rows, *term, reward="reward=weighted").lines[0]["reason"]
    assert reason.startswith("Reward fn failed on") and reason.endswith("form=messages."), reason
    score(source, rows, *term, "reward.terms.own.form=messages", "output_dir=again", reward="reward=weighted")
    assert lines("again/scores.jsonl")[0]["reward"] == 3


def test_a_reward_that_uses_signals_prints_and_forks_works(score):
    source = """
        import multiprocessing, signal
        from helper import size

        def fn(prompts, completions, **columns):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only a main thread may
            print("a debugging line")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(twice, completions)

        def twice(text):
            return 2 * size(text)
    """
    write("helper.py", "size = len")
    done = score(source, [{"response": "a"}, {"response": "abc"}])
    assert (done.rewards, "a debugging line" in done.err) == ([2, 6], True)


def test_a_trl_reward_gets_what_trl_gives(rlexp, toy):
    source = """
        def fn(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
            assert prompts == [columns["Copy"][0]] * 8 and all(isinstance(c, str) for c in completions)
            log_metric("steps", trainer_state.max_steps)
            log_extra("ids", [len(ids) for ids in completion_ids])
            return [trainer_state.global_step - len(ids) / 10 for ids in completion_ids]
    """
    write("grade.py", source)
    write("a.csv", "prompt,Copy\na,a\nb,b")
    job = [word for word in toy if "reward" not in word and "on_limit" not in word]
    options = ["env=dataset", "env.path=a.csv", "env.system_prompt=Hi", "sampler.max_tokens=2", "eval.tasks=0"]
    assert rlexp(*job, *options, "reward=grade.py:fn").status == 0
    assert [(round(m["reward/mean"], 1), m["reward/parts/steps"]) for m in lines("run/metrics.jsonl")] == [
        (-0.2, 3), (0.8, 3), (1.8, 3)
    ]  # fmt: skip
    assert {(e["status"], e["reason"]) for e in lines("run/episodes/train.jsonl")} >= {("truncated", "ids: 2")}


@pytest.mark.parametrize(
    "source",
    [
        """
        def fn(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
            right = solution_str == ground_truth and data_source == "sums"
            return {"score": right + bonus + extra_info["index"], "acc": right, "pred": solution_str}
        """,
        """
        def fn(data_sources, solution_strs, ground_truths, extra_infos, bonus):
            pairs = zip(solution_strs, ground_truths)
            return [{"score": (s == g) + bonus + 2, "acc": s == g, "pred": s} for s, g in pairs]
        """,
    ],
)
def test_verls_rewards_work_unchanged(score, source):
    row = {"prompt": CHAT, "data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 2}}
    done = score(source, [row | {"response": "4"}, row | {"response": "5"}], "reward.kwargs.bonus=0.5")
    assert done.rewards == [3.5, 2.5]
    assert (done.lines[1]["parts"], done.lines[1]["reason"]) == ({"acc": 0}, "pred: 5")


@pytest.mark.parametrize(
    "source",
    [
        "def fn(final, answer): return final == answer",
        "async def fn(response, **row): return response.endswith(row['answer'])",
        "def fn(episode): return episode.final == episode.task.answer",
        "def fn(group): return [e.final == e.task.answer for e in group.episodes]",
        "async def fn(completions, answer): return [c[-1] == a for c, a in zip(completions, answer)]",
        "import rlexp\ndef fn(final, answer): return rlexp.Score(value=final == answer)",
        "import rlexp\nclass fn(rlexp.Reward):\n    def score(self, episode): return episode.final == 'a'",
        "class Grade:\n    def __call__(self, final): return final == 'a'\nfn = Grade()",
    ],
)
def test_every_shape_of_reward(score, source):
    rows = [{"answer": "a", "response": f"<think>a</think>{reply}"} for reply in "ab"]
    assert score(source, rows).rewards == [1, 0]


def test_none_an_exception_a_crash_and_a_hang_cost_only_their_own_episode(score):
    source = """
        import os, time
        def fn(response):
            if response == "crash":
                os._exit(3)
            time.sleep(60 * (response == "hang"))
            return None if response == "none" else 1 / int(response)
    """
    done = score(source, [{"response": r} for r in ("crash", "hang", "none", "0", "2")], "reward.timeout=2")
    assert done.rewards == [None, None, None, None, 0.5]
    causes = ["status 3", "more than 2 s", "returned None", "grade.py, line 6"]
    assert all(cause in line["reason"] for cause, line in zip(causes, done.lines, strict=False))


@pytest.mark.parametrize(("overrides", "rewards"), [([], [None, 2]), (["reward.terms.a.if_none=0"], [1, 2])])
def test_a_term_that_does_not_apply_is_a_zero_only_if_asked(score, overrides, rewards):
    terms = ["reward.terms.a.type=grade.py:fn", "reward.terms.format.pattern=."]
    source = "def fn(completions): return [None, 1]"
    assert score(source, [{"response": "a"}] * 2, *terms, *overrides, reward="reward=weighted").rewards == rewards


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def fn(text, label): ...", "has a parameter 'text', and there is no such value"),
        ("def fn(completions, label): ...", "has a parameter 'label'"),
        ("def fn(solution_str, ground_truth): ...", "has a parameter 'ground_truth'"),
        ("def score(response): ...", "has no 'fn'. Choose from: score"),
        ("\nimport not_there", "No module named 'not_there' (GRADE, line 1)"),
        ("def fn(:", "SyntaxError"),
        ("raise SystemExit(0)", "failed to import"),
        ("fn = 3", "Name a function"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_at_once(score, source, message):
    done = score(source, [{"response": "a"}])
    assert (done.status, Path("out").exists()) == (2, False)
    assert message.replace("GRADE", os.path.abspath("grade.py")) in done.err


def test_a_hung_reward_process_ends_with_a_killed_run():
    write(
        "grade.py",
        "import os, time\ndef fn(response):\n    open('pid', 'w').write(str(os.getpid()))\n    time.sleep(99)",
    )
    write_rows("in.jsonl", [{"prompt": "p", "response": "a"}])
    with subprocess.Popen([*RLEXP, "score", "env=dataset", "reward=grade.py:fn", "input=in.jsonl"]) as process:
        wait_for(lambda: Path("pid").exists() and Path("pid").read_text())
        process.kill()
    wait_for(lambda: not running(Path("pid").read_text()), 20)


def test_an_environment_and_a_reward_from_a_package_resume_from_another_folder(rlexp, tiny):
    write("lab7/__init__.py", "")
    write("lab7/digits.py", "DIGITS = '0123456789'")
    write("lab7/grade.py", "from .digits import DIGITS\ndef fn(response): return any(d in response for d in DIGITS)")
    source = """
        import rlexp
        class Mine(rlexp.Environment):
            count: int = 9
            def tasks(self, split):
                return [rlexp.Task(prompt=f"{split} {i}") for i in range(self.count)]
    """
    write("random.py", source)  # it must not shadow the library
    job = ["env=random.py:Mine", "env.count=3", "env.on_limit=score", f"model.name={tiny}", "output_dir=run"]
    assert load_settings(job).sampler.max_tokens == 512  # not what the default environment suggests
    assert "Mine has no verify" in rlexp(*job).err
    assert rlexp(*job, "reward=lab7.grade:fn", "trainer.steps=1", "sampler.max_tokens=8").status == 0
    os.mkdir("elsewhere")
    subprocess.run([*RLEXP, "resume=../run", "trainer.steps=2"], cwd="elsewhere", check=True)
    assert (summary()["steps"], summary()["episodes"]["evaluated"], "error" in summary()["episodes"]) == (2, 9, False)
    assert {line["env"] for line in lines("run/episodes/train.jsonl")} == {"Mine"}


def test_the_estimator_recipe():
    advantage = load_settings(["experiment=maxrl"]).trainer.advantage
    rows = rows_of([episode(1, 1), *(episode(0, 1) for _ in range(3))], [episode(0, 1)], advantage=advantage)
    assert [row.advantages for row in rows] == [[3], [-1], [-1], [-1]]


def test_an_estimator_sees_the_episodes_and_the_batch():
    source = """
        def fn(episodes, batch_rewards):
            return [e.score.value - max(map(max, batch_rewards)) - e.tokens for e in episodes]
    """
    rows = rows_of([episode(1, 1), episode(None, 1)], [episode(5, 2)], advantage=f"{write('a.py', source)}:fn")
    assert [row.advantages[0] for row in rows] == [-5, -2]


def test_what_a_filter_leaves_out_is_in_no_baseline_or_denominator():
    source = """
        def short(episodes): return [e.tokens < 9 for e in episodes]
        def mixed(rewards): return len(set(rewards)) > 1
    """
    write("keep.py", source)
    group, flat = [episode(1, 1), episode(0, 1), episode(0, 9)], [episode(1, 4), episode(1, 4)]
    rows = rows_of(group, advantage="dr_grpo", filter="keep.py:short")
    assert [(row.advantages, row.weights) for row in rows] == [([0.5], [0.5]), ([-0.5], [0.5])]
    assert rows_of(group[:2], flat, filter="keep.py:mixed")[0].weights == [0.5]
    assert [one.fate for one in (*group, *flat)] == ["trained", "trained", "filtered", "filtered", "filtered"]


@pytest.mark.parametrize(
    ("option", "body", "message"),
    [
        ("advantage", "return [0.0]", "one finite number for each"),
        ("advantage", "return [float('nan')] * 2", "one finite number for each"),
        ("advantage", "return 1 / 0", r"raised ZeroDivisionError.*line 1"),
        ("filter", "pass", "returned None. Return True"),
        ("filter", "return [5, 3]", "Return True"),
    ],
)
def test_a_wrong_result_names_the_function(option, body, message):
    write("bad.py", f"def fn(rewards): {body}")
    with pytest.raises(UserError, match=message):
        rows_of([episode(1, 1), episode(0, 1)], **{option: f"{os.path.abspath('bad.py')}:fn"})


def test_a_run_with_its_own_estimator_filter_and_loss(rlexp, toy):
    source = """
        def advantage(rewards): return [r - min(rewards) for r in rewards]
        def keep(rewards): return any(rewards) and rewards[0] == 0
        def loss(logprobs, advantages): return -advantages * logprobs
        def summed(logprobs): return logprobs.sum()
    """
    write("method.py", source)
    job = [*toy, "trainer.advantage=method.py:advantage", "trainer.filter=method.py:keep", "trainer.steps=12"]
    assert rlexp(*job, "trainer.loss=method.py:loss", "trainer.passes=2", "eval.tasks=64").status == 0
    assert summary()["eval"]["after"] > summary()["eval"]["before"] + 0.2
    assert summary()["episodes"]["filtered"] > 0
    assert_counts_add_up()
    done = rlexp(*job, "trainer.loss=method.py:summed", "output_dir=other")
    assert (done.status, "a loss for each token" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("parameters", "status"), [("response, state", 2), ("response, completion", 2), ("completion, final", 0)]
)
def test_a_column_is_never_silently_hidden_by_a_name_of_ours(rlexp, parameters, status):
    write("grade.py", f"def fn({parameters}): return 1")
    write_rows("in.jsonl", [{"prompt": "a", "state": "Ohio", "completion": "gold", "response": "b"}])
    done = rlexp("score", "env=dataset", "reward=grade.py:fn", "input=in.jsonl")
    assert (done.status, "both a column and a name" in done.err) == (status, bool(status))


def test_a_secret_is_stored_neither_with_the_config_nor_in_an_error(rlexp, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "open-sesame")
    write("grade.py", "import os\ndef fn(response, auth=''): raise OSError(os.environ['JUDGE_TOKEN'])")
    write_rows("in.jsonl", [{"prompt": "a", "response": "b"}])
    job = ["score", "env=dataset", "reward=grade.py:fn", "input=in.jsonl", "output_dir=out"]
    for given in ("reward.kwargs.auth=${oc.env:JUDGE_TOKEN}", "reward.kwargs.api_key=abc"):
        assert "holds a secret" in rlexp(*job, given).err
    assert rlexp(*job).status == 1
    assert "OSError: [redacted]" in lines("out/scores.jsonl")[0]["reason"]
