import asyncio
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from builders import history
from helpers import (
    RLEXP,
    assert_counts_add_up,
    descendants,
    lines,
    running,
    snapshot,
    summary,
    wait_for,
    write_rows,
)
from safetensors.torch import load_file

from rlexp.runs.folder import RunFolder
from rlexp.training import learner
from rlexp.training.learner import TrlLearner


def fail_at(monkeypatch, step, fault):
    real, calls = TrlLearner.step, []

    async def failing(self, rows):
        calls.append(1)
        if len(calls) == step:
            await fault()
        return await real(self, rows)

    monkeypatch.setattr(TrlLearner, "step", failing)


@pytest.mark.parametrize("options", [[], ["trainer.lora_rank=8", "trainer.kl=0.01", "trainer.lr=3e-2"]])
def test_a_run_learns_and_leaves_a_complete_folder(rlexp, toy, options):
    import datasets
    import pandas
    from transformers import AutoModelForCausalLM, AutoTokenizer

    done = rlexp(*toy, "trainer.steps=20", "eval.every=10", "eval.tasks=64", *options)
    assert done.status == 0, done.err
    result = summary()
    assert (result["status"], result["steps"]) == ("done", 20)
    assert result["eval"]["after"] > result["eval"]["before"] + 0.3
    assert_counts_add_up()
    metrics = lines("run/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 21))
    assert [line["step"] for line in metrics if "eval/reward" in line] == [10, 20]
    assert max(line.get("logprob_gap/max", 0) for line in metrics) < 1e-3
    every_step = {"grad_norm", "entropy/sampled", "clip_fraction", "lr", "truncated", "tokens/per_second"}
    assert all(every_step <= line.keys() and line["memory/peak_gb"] > 0.1 for line in metrics)
    assert {"entropy", "kl/sampler", "logprob_gap/mean"} <= metrics[0].keys()
    assert (metrics[2].get("kl/reference", 0) > 0) == bool(options)
    assert len(re.findall(r"step +\d+/20  reward [\d.]+  usable groups .* cut off .* ETA", done.out)) == 20
    assert "though the demonstrations fit in sampler.max_tokens=12" in done.err
    assert len(pandas.read_json("run/episodes/train.jsonl", lines=True)) == 20 * 32
    loaded = datasets.load_dataset("json", data_files="run/episodes/*.jsonl", split="train", cache_dir="cache")
    assert len(loaded) == 20 * 32 + 3 * 64
    best = max((10, 20), key=lambda step: metrics[step - 1]["eval/reward"])
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {"best", f"step-{best:08d}", "step-00000020"}
    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(loaded[0]["prompt"], add_generation_prompt=True, return_tensors="pt")
    assert re.search("[0-9]", tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0, -12:]))


@pytest.mark.parametrize(
    "shape", [["trainer.tasks_per_step=3", "trainer.group_size=5"], ["trainer=reinforce", "trainer.group_size=1"]]
)
def test_any_batch_shape_trains(rlexp, toy, shape):
    assert rlexp(*toy, *shape, "eval.tasks=0").status == 0
    assert summary()["episodes"]["trained"] > 0
    assert summary()["eval"] == {"before": None, "after": None}


def test_a_toy_opens_without_a_warning_about_its_own_limit(rlexp, toy):
    done = rlexp(*toy)
    assert (done.err, lines("run/metrics.jsonl")[0]["truncated"] > 0.5) == ("", True)


def test_model_text_stays_text_in_the_report(rlexp, toy):
    assert rlexp(*toy, "env.prompt=<script>alert({a})</script>").status == 0
    page = Path("run/report.html").read_text()
    assert ("<script>alert" in page, "\\u003cscript>alert" in page, "\\u003cpolyline" in page) == (False, True, True)


def test_a_run_without_signal_says_why_and_stops(rlexp, toy):
    done = rlexp(*toy, "reward.pattern=never", "trainer.steps=50", "trainer.no_signal_patience=4", "env.on_limit=zero")
    assert (done.status, summary()["status"], summary()["steps"]) == (1, "no_signal", 4)
    assert re.search(r"4 steps without signal.*32 no_signal.*sampler.max_tokens", done.err)
    shown, kept = re.findall("Warning: (.*)", done.err), Path("run/logs/warnings.log").read_text().splitlines()
    assert shown and [line.split(" ", 1)[1] for line in kept] == shown


def test_updates_that_are_skipped_are_not_counted_as_training(rlexp, toy, monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda *_, **__: torch.tensor(torch.nan))
    done = rlexp(*toy, "trainer.no_signal_patience=2", "eval.tasks=0")
    assert (done.status, summary()["steps"], "not finite" in done.err) == (1, 2, True)
    assert "trained" not in summary()["episodes"]
    assert (summary()["episodes"]["non_finite"] > 0, summary()["skipped_updates"]) == (True, 2)


def test_a_reward_that_always_fails_stops_the_run_and_is_never_a_number(rlexp, toy, plugin):
    source = "import rlexp\nclass Down(rlexp.Reward):\n    def score(self, episode):\n        raise OSError('no judge')"
    plugin("down", source, {"rlexp.rewards": {"down": "Down"}})
    job = [word for word in toy if "reward" not in word]
    for options in (["eval.tasks=4"], ["eval.tasks=0"]):
        shutil.rmtree("run", ignore_errors=True)
        done = rlexp(*job, "reward=down", *options)
        assert (done.status, "no judge" in done.err.splitlines()[-1] + done.err.splitlines()[-2]) == (1, True)
        assert set(summary()["episodes"]) == {"error"}
    assert not any("reward/mean" in line for line in lines("run/metrics.jsonl"))
    assert lines("run/metrics.jsonl")[0]["truncated"] > 0.5


def test_a_folder_that_holds_a_run_is_left_alone(rlexp, toy):
    assert rlexp(*toy).status == 0
    before = snapshot("run")
    again, changed, finished = rlexp(*toy), rlexp("resume=run", "trainer.lr=1"), rlexp("resume=run")
    assert (again.status, changed.status, finished.status) == (2, 2, 0)
    assert "resume=run" in again.err
    assert "cannot change trainer.lr" in changed.err
    held = RunFolder(Path("run"), new=False)
    assert "in use" in rlexp("resume=run").err
    held.close()
    assert snapshot("run") == before


def test_a_stalled_update_names_the_phase(rlexp, toy, monkeypatch):
    fail_at(monkeypatch, 2, lambda: asyncio.sleep(60))
    done = rlexp(*toy, "backend.timeout=8")
    assert (done.status, summary()["status"]) == (1, "failed")
    assert re.search(r"The update took more than 8 s.*backend.timeout.\nTo continue: rlexp resume=run", done.err)


def test_the_longest_row_is_tried_before_anything_is_written(rlexp, toy, monkeypatch):
    tried = []

    def hungry(network, pack, *_):
        tried.append(len(pack.rows[0].ids))
        return torch.empty(1 << 50)

    monkeypatch.setattr(learner, "pack_logprobs", hungry)
    done = rlexp(*toy, "stages=[{after:2,max_tokens:300}]")
    assert (done.status, "a trial of the longest row" in done.err, Path("run").exists()) == (1, True, False)
    assert tried == [len("_<u>What is 25 + 25? Reply with only the number._\n<a>") + 300]


def test_running_out_of_memory_names_the_setting_and_the_run_resumes_with_it_lowered(rlexp, toy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TrlLearner, "backward", lambda self, rows: torch.empty(1 << 50))
        assert "Memory ran out during the update. Lower trainer.pack_tokens" in rlexp(*toy).err
    assert rlexp("resume=run", "trainer.pack_tokens=64").status == 0
    assert "pack_tokens: 64" in Path("run/config.yaml").read_text()
    assert_counts_add_up()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: shutil.rmtree(saved), "has no checkpoint"),
        (lambda saved: (saved / "learner.pt").write_text("torn"), "learner.pt cannot be read"),
        (lambda saved: (saved / "progress.json").write_text('{"format": 1, "step": 2}'), "lacks sources"),
        (lambda saved: (saved / "progress.json").write_text('{"format": 99}'), "format 99"),
        (lambda saved: Path("run/metrics.jsonl").write_text(""), "shorter than its checkpoint"),
    ],
)
def test_a_damaged_run_is_an_error_never_a_fresh_start(rlexp, toy, monkeypatch, damage, message):
    async def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(0.1)

    fail_at(monkeypatch, 2, interrupt)
    assert "Stopped and saved at step 2" in rlexp(*toy).err
    damage(Path("run/checkpoints/step-00000002"))
    before = snapshot("run")
    done = rlexp("resume=run")
    assert (done.status, message in done.err, snapshot("run") == before) == (2, True, True)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        signal.SIGKILL,
    ],
    ids=lambda number: number.name,
)
def test_a_stopped_run_resumes_to_the_end_of_an_unbroken_one(rlexp, tiny, tmp_path, number):
    write_rows(tmp_path / "tasks.jsonl", [{"problem": f"Say {i}", "answer": i} for i in range(10)])
    job = [
        "env=math", "env.path=tasks.jsonl", "env.on_limit=score", "env.workers=1", "reward=shaped",
        "reward.terms.length.max_chars=20", f"model.name={tiny}", "sampler.max_tokens=8", "trainer.lr=1e-3",
        "trainer.steps=24", "checkpoint.every=10", "eval.every=5",
    ]  # fmt: skip
    assert rlexp(*job, "output_dir=whole").status == 0
    with subprocess.Popen([*RLEXP, *job, "output_dir=run"], stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: Path("run/summary.json").exists() and summary()["steps"] >= 12)
        children = descendants(process.pid)
        process.send_signal(number)
        printed = process.communicate(timeout=90)[1]
    assert children
    wait_for(lambda: not any(map(running, children)), 20)
    if number == signal.SIGKILL:
        with open("run/episodes/train.jsonl", "a") as log:
            log.write('{"step": 13, "torn')
    else:
        assert (process.returncode, summary()["status"]) == (1, "interrupted")
        assert "rlexp resume=run" in printed

    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    assert rlexp("resume=../run").status == 0
    os.chdir("..")
    assert history("run") == history("whole")
    assert [line["step"] for line in lines("run/metrics.jsonl")] == list(range(1, 25))
    torch.testing.assert_close(load_file("run/model/model.safetensors"), load_file("whole/model/model.safetensors"))
    assert_counts_add_up()
    undone = [line for file in Path("run/episodes").glob("rolled_back*") for line in lines(file)]
    assert bool(undone) == (number == signal.SIGKILL)
    redone = [line for line in lines("run/episodes/train.jsonl") if line["step"] > 10]
    assert not {line["calls"][0]["version"] for line in undone} & {line["calls"][0]["version"] for line in redone}
