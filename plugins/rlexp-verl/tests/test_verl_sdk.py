"""The real verl, from `rlexp install verl`: on a CPU with a stand-in for vLLM's engine, or with `gpu` all of it."""

import asyncio
import json
import os
import signal
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import rlexp_verl
import torch
from helpers import RLEXP, descendants, lines, make_model, need, running, summary, wait_for, write

from rlexp import BackendContract
from rlexp.jobs.check.backend import FIRST, SECOND
from rlexp.plan.overrides import load_settings
from rlexp.training.remote.settings import ADAM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("offline")]
ON_CPU = Path(__file__).parent / "on_cpu"


@pytest.fixture
def verl(monkeypatch):
    """Its Python."""
    python = rlexp_verl.Verl().interpreter
    need("rlexp/verl" in python, "verl is not installed: run `rlexp install verl`")
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets go there
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        yield python


@pytest.fixture
def on_cpu(verl, monkeypatch, tmp_path):
    """Two GPUs in name only. It gives the overrides."""
    write(tmp_path / "site/vllm-0.24.0.dist-info/METADATA", "Name: vllm\nVersion: 0.24.0\n")
    write(tmp_path / "site/vllm.py", "")
    monkeypatch.setenv("PYTHONPATH", f"{ON_CPU}:{tmp_path}/site")
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "verl_on_cpu")
    monkeypatch.setenv("VERL_ENGINE_DEVICE", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    further = (
        "actor.fsdp_config.mixed_precision.param_dtype=fp32",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
    )
    return ["backend=verl", *(f"backend.verl.{word}" for word in further)]


def test_batches_losses_and_config_are_verls(verl, on_cpu, tiny, monkeypatch):
    words = "lora_rank=4", "lora_targets=[q_proj]", "max_grad_norm=0.5", "weight_decay=0.1"
    job = load_settings([f"model.name={tiny}", *(f"trainer.{word}" for word in words)]).job
    plain = {"model": job.model.model_dump(), "trainer": job.trainer.model_dump(mode="json"), "adam": ADAM}
    keys = [*rlexp_verl.OURS, *(f"{part}.{name}" for part, names in rlexp_verl.OPEN_KEYS.items() for name in names)]
    monkeypatch.setenv("RLEXP_TEST_GIVEN", json.dumps({"job": plain | {"temperature": 0.7, "seed": 0}, "keys": keys}))
    monkeypatch.setenv("PYTHONPATH", str(Path(rlexp_verl.__file__).parent), prepend=":")
    alone = ["--config-file", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--tb=short"]
    subprocess.run([verl, "-m", "pytest", *alone, ON_CPU / "verl_checks.py"], check=True, timeout=900)


def test_without_a_gpu_it_says_so(rlexp, toy, verl, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = rlexp(*toy, "backend=verl")
    assert done.status == 2 and "backend=verl needs a GPU" in done.err, done.err


def test_two_ranks_update_as_trl_does(on_cpu, tmp_path):
    """All weights of a model with dropout, in several passes, with each of the three losses."""
    model = make_model(tmp_path / "model", attention_dropout=0.5, tie_word_embeddings=False)
    job = [f"model.name={model}", "sampler.temperature=0.7", "trainer.weight_decay=1", "trainer.pack_tokens=12"]
    sampled = [replace(FIRST, logprobs=[-9, -5.5, -4]), SECOND, *[replace(SECOND, ids=[11, 12, 13, 14])] * 5]
    again = [replace(row, old_logprobs=[-6.5, -5.6, -5][: len(row.positions)]) for row in sampled]

    async def main(*backend):
        contract = BackendContract()
        async with contract._learner(contract._settings([*job, *backend])) as (learner, _):
            metrics = [await learner.step(rows) for rows in (sampled, sampled, [], again, [FIRST])]
            return metrics, (await learner.logprobs([FIRST]))[0]

    (theirs, expected), (ours, found) = (
        asyncio.run(main("backend.gpus=0")),
        asyncio.run(main(*on_cpu, "backend.gpus=2")),
    )
    assert found == pytest.approx(expected, abs=1e-4) and "grad_norm" in ours[0]
    for own, other in zip(ours, theirs, strict=True):
        del own["tokens/computed"]
        assert own == pytest.approx({name: other[name] for name in own}, abs=1e-4)


def test_a_run_trains_resumes_and_leaves_nothing_when_killed(rlexp, toy, on_cpu):
    job = [*toy, *on_cpu, "sampler.max_tokens=4", "sampler.temperature=0.7", "eval.tasks=2"]
    done = rlexp(*job)
    assert done.status == 0 and summary()["episodes"]["trained"], done.err
    assert Path("run/model/model.safetensors").is_file()
    assert "Set backend.gpus=1" in rlexp("resume=run", "trainer.steps=4", "backend.gpus=2").err
    with subprocess.Popen([*RLEXP, "resume=run", "trainer.steps=1000", "backend.gpus=1"]) as driver:
        try:
            wait_for(lambda: Path("run/metrics.jsonl").read_text().count("logprob_gap/max") > 5, 900, of=driver)
            started = descendants(driver.pid)
            own = [one for one in psutil.net_connections() if one.pid in started and one.status == "LISTEN"]
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(running, started)))
    assert {one.laddr.ip.removeprefix("::ffff:") for one in own} == {"127.0.0.1"}, own
    assert max(line.get("logprob_gap/max", 0) for line in lines("run/metrics.jsonl")) < 1e-4


class TestOnCpu(BackendContract):
    @pytest.fixture
    def overrides(self, on_cpu, tiny):
        return [f"model.name={tiny}", *on_cpu, "trainer.lora_rank=4"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnGpu(BackendContract):
    tolerance, lr = 0.03, 1e-2  # bf16

    @pytest.fixture(params=[0, 8], ids=["full", "lora"])
    def overrides(self, verl, wide, request):
        own = ["backend=verl", "backend.verl.rollout.enforce_eager=true"]
        return [f"model.name={wide}", *own, f"trainer.lora_rank={request.param}"]
