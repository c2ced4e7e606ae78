"""`rlexp.train`, `rlexp.evaluate` and `rlexp.load`."""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

import datasets
import nbformat
import pandas
import pytest
from helpers import ROOT, SMOL, summary
from nbclient import NotebookClient

import rlexp as api
from rlexp.config import live

ROWS = [{"question": f"q{n}", "answer": str(n)} for n in range(40)]


@pytest.fixture
def job(tiny):
    small = ["trainer.steps=3", "trainer.warm_start=0", "sampler.max_tokens=4", "trainer.tasks_per_step=2"]
    return [f"model.name={tiny}", *small, "env.on_limit=score", "tracker=none", "output_dir=run"]


def test_it_trains_in_a_running_loop_on_a_dataset_and_closures(job, rlexp):
    seen = []
    steps = []

    def digits(response, answer):
        seen.append(answer)
        return sum(map(str.isdigit, response))

    def on_step(metrics):
        steps.append((metrics["step"], threading.current_thread()))
        return metrics["step"] == 2

    async def cell():
        split = datasets.Dataset.from_list(ROWS).shuffle(seed=0).train_test_split(8, seed=0)
        return api.train(
            *job, dataset=split, reward=[digits, lambda completions: [1] * len(completions)], on_step=on_step
        )

    run = asyncio.run(cell())
    assert steps == [(1, threading.main_thread()), (2, threading.main_thread())]
    assert (run.summary["status"], list(run.metrics["step"]), run.folder) == ("done", [0, 1, 2], Path("run").absolute())
    assert run.episodes["split"].value_counts().to_dict() == {"train": 32, "eval": 16} and len(seen) == 48
    assert {"reward/parts/digits", "reward/parts/lambda"} <= set(api.load("run").metrics)
    assert "def digits" in Path("run/provenance/digits.py").read_text()
    api.evaluate(run, reward=[lambda completions: [7] * len(completions)], dataset=ROWS)
    assert api.evaluate(run).metrics["reward"].item() == run.summary["eval"]["after"]
    live._objects.clear()
    assert "Pass it again" in rlexp("resume=run").err
    with pytest.raises(api.UserError, match="not rewarded by len"):
        api.train("resume=run", reward=len)
    assert api.train("resume=run", reward=[digits, lambda completions: [1] * len(completions)]).summary["steps"] == 3


@pytest.mark.parametrize("stop", [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGINT)], ids=["raises", "ctrl-c"])
def test_a_run_is_saved_before_the_callers_error_goes_on(job, stop):
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)) as raised:
        api.train(*job, "trainer.steps=50", dataset=pandas.DataFrame(ROWS), on_step=lambda metrics: stop())
    assert summary()["status"] == "interrupted" and "resume=run" in raised.value.__notes__[0]
    assert Path(f"run/checkpoints/step-{summary()['steps']:08d}").is_dir()


@pytest.mark.parametrize(
    ("overrides", "arguments", "cause"),
    [
        (["trainer.stepz=1"], {}, "Did you mean steps"),
        ([{"seed": 1}], {}, "Pass each as text"),
        ([], {"dataset": "rows.csv"}, "env.path"),
        ([], {"dataset": [{"a": 1}, {"a": "b"}]}, "one type"),
        ([], {"reward": "verifier"}, "as an override"),
        (["reward=verifier"], {"reward": len}, "given twice"),
        (["hydra.mode=MULTIRUN"], {"on_step": print}, "other processes"),
    ],
)
def test_errors_are_exceptions(overrides, arguments, cause):
    with pytest.raises(api.UserError, match=cause):
        api.train(*overrides, **arguments)


@pytest.mark.long
def test_the_notebook_runs(tiny, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", os.path.abspath("ipython"))
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    notebook.cells[1].source = notebook.cells[1].source.replace(SMOL, tiny).replace("steps = 10", "steps = 2")
    NotebookClient(notebook, timeout=300).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<iframe sandbox" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown)
    run, fork = (api.load(folder) for folder in sorted(Path("outputs").glob("*_dataset*")) if "eval" not in folder.name)
    assert (fork.summary["parent"]["id"], fork.summary["steps"]) == (run.summary["id"], 3)
