"""SDK 0.25 against SkyRL's server, which really trains. Run with -s to see the loss curves."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest
from helpers import lines, need, summary, wait_for
from peft import set_peft_model_state_dict
from rlexp_tinker import Tinker
from safetensors.torch import load_file

from rlexp import BackendContract
from rlexp.core.errors import Misconfigured
from rlexp.core.files import write_json
from rlexp.jobs.check.backend import FIRST, SECOND

pytestmark = pytest.mark.slow

CONTRACT = BackendContract()
# Two adapters besides the base model, so a run that kept its slot would fail later tests. Fixed sizes compile once.
SIZES = {"max_lora_adapters": 3, "max_lora_rank": 16, "train_micro_batch_size": 4, "sample_max_num_sequences": 16}
LORA = ["trainer.lora_rank=16", "trainer.max_grad_norm=0"]


def answers(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/api/v1/healthz", timeout=5):
        return True
    return False


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    programs, folder = Path(Tinker(dialect="skyrl", base_url=url).interpreter).parent, tmp_path_factory.mktemp("skyrl")
    need(list(programs.parent.glob("lib/*/site-packages/skyrl")), "SkyRL is not installed: run `rlexp install skyrl`")
    argv = ["uv", "run", "--no-project", "-m", "skyrl.tinker.api", "--backend", "jax", "--base-model", tiny]
    argv += ["--host", "127.0.0.1", "--port", str(port), "--backend-config", json.dumps(SIZES)]
    argv += ["--database-url", f"sqlite:///{folder}/db", "--checkpoints-base", f"{folder}/stored"]
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "UV_PYTHON": str(programs / "python"), "UV_OFFLINE": "1"}
    env = os.environ | env | {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(argv, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(lambda: answers(url), 300, of=child)
        yield SimpleNamespace(url=url, child=child, stored=lambda: set(folder.glob("stored/**/*.tar.gz")))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait(30)


@pytest.fixture
def overrides(tiny, server, monkeypatch):
    assert server.child.poll() is None, "the server has ended: see its log"
    monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")
    return ["backend=tinker", "backend.dialect=skyrl", f"backend.base_url={server.url}", f"model.name={tiny}", *LORA]


def with_learner(overrides, work):
    async def main():
        async with CONTRACT._learner(CONTRACT._settings(overrides)) as (learner, _):
            return await work(learner)

    return asyncio.run(main())


def show(name, values):
    print(f"\n{name}:", *(f"{value:.4f}" for value in values))


class TestSkyrl(BackendContract):
    pass


@pytest.mark.parametrize("loss", ["cispo", "ppo"])
def test_from_one_adapter_the_updates_are_those_of_trl(tiny, overrides, tmp_path, loss):
    """Rows of unlike lengths, and under cispo two kinds of loss in one update, so that a wrong scale would show."""
    long = replace(FIRST, ids=[*range(40, 56), *FIRST.ids], positions=[place + 16 for place in FIRST.positions])
    rows = [replace(FIRST, logprobs=[-9, -5.5, -4]), replace(SECOND, advantages=[1, 0.5]), long]
    job = [f"trainer.loss={loss}", "trainer.weight_decay=1"]

    async def train(learner):
        batch = rows
        if loss == "ppo":  # as in a step of several passes, so that the clip acts
            batch = [
                replace(row, old_logprobs=old) for row, old in zip(rows, await learner.logprobs(rows), strict=True)
            ]
        return [await learner.step(batch) for _ in range(8)]

    async def at_skyrl(learner):
        await learner.export(tmp_path)
        return await train(learner)

    async def from_its_start(learner):
        set_peft_model_state_dict(learner.trl.model, load_file(tmp_path / "adapter_model.safetensors"))
        return await train(learner)

    ours = with_learner([*overrides, *job], at_skyrl)
    same, own = (with_learner([f"model.name={tiny}", *LORA, *job], work) for work in (from_its_start, train))
    for name, steps in {"SkyRL": ours, "trl from SkyRL's adapter": same, "trl from its own": own}.items():
        show(f"{loss} loss, {name}", [step["loss"] for step in steps])
    assert ours[-1]["loss"] < ours[0]["loss"] - 0.05 and (loss == "cispo" or ours[-1]["clip_fraction"])
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in ours] == pytest.approx([step[name] for step in same], rel=1e-3, abs=1e-3)


def test_a_run_learns_across_a_resume_as_under_trl(rlexp, toy, server, overrides):
    before = server.stored()
    job = [*toy, "sampler.max_tokens=16", "trainer.schedule=constant", "trainer.tasks_per_step=4", "eval.tasks=4"]
    job.append("trainer.lr=5e-3")
    assert rlexp(*job, *overrides, "trainer.steps=15").status == 0
    assert rlexp("resume=run", "trainer.steps=30").status == 0
    assert rlexp(*job, *LORA, "trainer.steps=30", "output_dir=trl").status == 0
    for run in ("run", "trl"):
        steps = [line for line in lines(f"{run}/metrics.jsonl") if "lr" in line]
        rewards = [step["reward/mean"] for step in steps]
        assert len(rewards) == 30 and mean(rewards[-10:]) > mean(rewards[:3]) + 0.25
        assert max(step.get("logprob_gap/max", 0) for step in steps) < 1e-3
    (state,) = Path("run").glob("checkpoints/*/remote.json")
    name = json.loads(state.read_text())["state"]["path"].rpartition("/")[2]
    assert [file.name for file in server.stored() - before] == [f"{name}.tar.gz"]
    assert summary()["episodes"]["trained"] and rlexp("export", "run").status == 0


def test_a_lost_checkpoint_and_another_model_are_named(overrides, wide, tmp_path):
    write_json(tmp_path / "remote.json", {"updates": 1, "state": {"path": "tinker://a/weights/b"}})
    with pytest.raises(Misconfigured, match="has no tinker://a/weights/b"):
        with_learner(overrides, lambda learner: learner.load(tmp_path))
    with pytest.raises(Misconfigured, match="does not train"):
        with_learner([*overrides, f"model.name={wide}"], lambda learner: learner.publish(0))
