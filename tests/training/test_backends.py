"""The contract of back ends, and what rlexp does for a remote one."""

import asyncio
import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import RLEXP, ROOT, lines, summary, wait_for

from rlexp import BackendContract, UserError
from rlexp.jobs.check.backend import FIRST, SECOND
from rlexp.plan.overrides import load_settings

pytestmark = pytest.mark.long

PLUGIN = f"""
import rlexp

class Plain(rlexp.RemoteBackend):
    'Trains in plain torch.'
    log: str = "calls"
    fault: str = ""
    service, sampler, requires, key = "{ROOT}/tests/support/torch_service.py:Service", "plain", "torch>=2", "PLAIN_KEY"
    honours = frozenset({{"trainer.lora_rank", "trainer.max_grad_norm"}})
"""


@pytest.fixture
def plain(plugin, monkeypatch):
    monkeypatch.setenv("PLAIN_KEY", "dummy")
    points = {"rlexp.backends": {"plain": "Plain"}, "rlexp.samplers": {"plain": "rlexp.RemoteSampler"}}
    plugin("plain_backend", PLUGIN, points)
    return ["backend=plain", "trainer.lora_rank=4"]


def calls():
    return Path("calls").read_text().split() if Path("calls").exists() else []


class TestTrl(BackendContract):
    @pytest.fixture
    def overrides(self, tiny):
        return [f"model.name={tiny}", "trainer.lora_rank=4"]


@pytest.mark.slow
class TestRemote(BackendContract):
    @pytest.fixture
    def overrides(self, tiny, plain):
        return [f"model.name={tiny}", *plain]


@pytest.mark.parametrize("loss", ["ppo", pytest.param("cispo", marks=pytest.mark.slow)])
def test_a_remote_update_is_that_of_trl(tiny, plain, loss):
    sampled = [replace(FIRST, logprobs=[-9, -5.5, -4]), SECOND]
    again = [replace(row, old_logprobs=[-6.5, -5.6, -5][: len(row.positions)]) for row in sampled]

    async def main(*backend):
        contract, job = BackendContract(), [f"model.name={tiny}", f"trainer.loss={loss}", "trainer.warmup_steps=1"]
        async with contract._learner(contract._settings([*job, *backend])) as (learner, _):
            return [await learner.step(rows) for rows in (sampled, sampled, [], again, sampled)]

    for theirs, ours in zip(asyncio.run(main(plain[1])), asyncio.run(main(*plain)), strict=True):
        assert theirs.keys() - ours.keys() <= {"entropy", "grad_norm"}
        del ours["tokens/computed"]
        assert ours == pytest.approx({name: theirs[name] for name in ours}, abs=1e-4)


def test_a_run_trains_resumes_prunes_and_closes(rlexp, toy, plain):
    job = [*toy, *plain, "sampler.max_tokens=2", "trainer.steps=1", "eval.tasks=2", "checkpoint.best=false"]
    assert (rlexp(*job).status, rlexp("resume=run", "trainer.steps=2").status) == (0, 0)
    assert calls() == ["open", "close", "open", "forget", "close"] and summary()["episodes"]["trained"]
    assert all(line["logprob_gap/max"] < 1e-4 for line in lines("run/metrics.jsonl"))
    assert Path("run/model/adapter_config.json").is_file()


@pytest.mark.parametrize("fault", ["hang", "stuck"])
def test_a_killed_run_still_releases_its_service_or_says_that_it_cannot(toy, plain, fault):
    driver = subprocess.Popen([*RLEXP, *toy, *plain, f"backend.fault={fault}"], stderr=subprocess.PIPE, text=True)
    wait_for(calls, of=driver)
    os.kill(driver.pid, signal.SIGKILL)
    assert ("MAY STILL HOLD" in driver.communicate(timeout=60)[1]) == (fault == "stuck")
    assert calls() == ["open", "close"]


def test_spoilt_weights_never_replace_the_last_checkpoint(rlexp, toy, plain):
    done = rlexp(*toy, *plain, "trainer.lr=1e30", "trainer.steps=1", "eval.tasks=0")
    assert (done.status, os.listdir("run/checkpoints").count("step-00000001")) == (1, 0) and "not finite" in done.err


def test_a_missing_key_or_package_is_one_line(rlexp, toy, plain, monkeypatch):
    assert "needs 'torch>=2'" in rlexp(*toy, *plain, "backend.python=/bin/false", "dry_run=true").err
    monkeypatch.delenv("PLAIN_KEY")
    done = rlexp(*toy, *plain, "dry_run=true")
    assert (done.status, done.err.count("\n")) == (2, 1) and "Export it as PLAIN_KEY" in done.err
    assert "EXPERIMENTAL" in rlexp("list", "backends").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("trainer.kl=0.1 sampler.temperature=0.6", "set: sampler.temperature=1 trainer.kl=0"),
        ("trainer.schedule=warmup_stable_decay", "cannot honour trainer.schedule"),
        ("trainer=gspo", "cannot honour trainer.loss"),
        ("trainer.max_staleness=1", "cannot honour trainer.max_staleness"),
        ("sampler=vllm", "cannot hand its weights"),
        ("backend=trl sampler=plain", "only while its own back end trains"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(plain, words, cause):
    with pytest.raises(UserError, match=cause):
        load_settings([*plain[words.startswith("backend") :], *words.split()])
