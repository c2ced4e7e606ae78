"""The current SDK against a stand-in server."""

import asyncio
import io
import json
import runpy
import socket
import subprocess
import sys
import tarfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
from helpers import RLEXP, lines, need, summary, wait_for
from rlexp_tinker import Tinker
from tinker_stand_in import KEY, StandIn

from rlexp import BackendContract, UserError
from rlexp.core.errors import Fault, Misconfigured
from rlexp.core.files import write_json
from rlexp.jobs.check.backend import FIRST, SECOND
from rlexp.plan.overrides import load_settings

CONTRACT = BackendContract()
SHORT = ["sampler.max_tokens=2", "trainer.tasks_per_step=2", "eval.tasks=2"]


@pytest.fixture
def server(tiny, monkeypatch):
    found = list(Path(Tinker().interpreter).parents[1].glob("lib/*/site-packages/tinker/proto/tinker_public_pb2.py"))
    need(found, "the Tinker SDK is not installed: run `rlexp install tinker`")
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    monkeypatch.setenv("TINKER_TELEMETRY", "1")
    with StandIn(tiny, str(found[0])) as own:
        threading.Thread(target=own.serve_forever, args=(0.02,), daemon=True).start()
        yield own
        own.shutdown()
    assert "telemetry" not in own.calls


@pytest.fixture
def overrides(tiny, server):
    return ["backend=tinker", f"backend.base_url={server.url}", f"model.name={tiny}"]


def with_learner(overrides, work):
    async def main():
        async with CONTRACT._learner(CONTRACT._settings(overrides)) as (learner, _):
            return await work(learner)

    return asyncio.run(main())


def states_in(run):
    return {json.loads(file.read_text())["state"]["path"] for file in Path(run).glob("checkpoints/*/remote.json")}


@pytest.mark.slow
class TestStandIn(BackendContract):
    pass


@pytest.mark.parametrize("loss", ["ppo", pytest.param("cispo", marks=pytest.mark.slow)])
def test_updates_are_those_of_trl_in_spite_of_retries(tiny, server, overrides, loss):
    sampled = [replace(FIRST, logprobs=[-9, -5.5, -4]), *[SECOND] * 9]
    again = [replace(row, old_logprobs=[-6.5, -5.6, -5][: len(row.positions)]) for row in sampled]
    job = [f"trainer.loss={loss}", "trainer.weight_decay=5", "trainer.max_grad_norm=2"]
    server.faults.update(forward_backward=[503], optim_step=[None, 429], retrieve_future=[408, 500])

    async def work(learner):
        return [await learner.step(rows) for rows in (sampled, again, [FIRST], sampled)]

    ours = with_learner([*overrides, *job], work)
    for got, expected in zip(
        ours, with_learner([f"model.name={tiny}", "trainer.lora_rank=16", *job], work), strict=True
    ):
        del got["tokens/computed"]
        assert "grad_norm" in got and got == pytest.approx({name: expected[name] for name in got}, abs=1e-3)
    assert not any(server.faults.values())


def test_a_run_trains_resumes_prunes_and_leaves_only_its_checkpoints(rlexp, toy, server, overrides):
    server.faults.update(asample=[500], delete=[503])
    assert rlexp(*toy, *overrides, *SHORT, "trainer.steps=1", "checkpoint.best=false").status == 0
    first = states_in("run")
    assert rlexp("resume=run", "trainer.steps=2").status == 0
    assert server.stored.keys() == states_in("run") and not first & server.stored.keys()
    assert list(server.sessions.values()) == ["finished"] * 2 and "load_weights" in server.calls
    assert summary()["episodes"]["trained"] and not any(server.faults.values())
    assert max(line["logprob_gap/max"] for line in lines("run/metrics.jsonl") if "logprob_gap/max" in line) < 1e-4
    assert Path("run/model/adapter_model.safetensors").is_file()
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


@pytest.mark.slow
def test_it_samples_during_an_update(rlexp, toy, server, overrides):
    assert rlexp(*toy, *overrides, *SHORT, "trainer.max_staleness=1", "trainer.steps=4").status == 0
    assert max(line.get("staleness/max", 0) for line in lines("run/metrics.jsonl")) == 1
    assert server.stored.keys() == states_in("run")


def test_a_wrong_key_is_one_line(rlexp, toy, server, overrides, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-wrong-key-123")
    done = rlexp(*toy, *overrides)
    assert done.status == 2 and "Tinker refused the key" in done.err and "wrong-key" not in done.err + done.out
    assert "Traceback" not in done.err and not server.sessions


def test_a_key_of_the_wrong_form_is_refused_in_a_dry_run(rlexp, toy, server, overrides, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "sk-dummy")
    assert "must start with tml-" in rlexp(*toy, *overrides, "dry_run=true").err and not server.calls


def test_failures_name_their_cause_and_leave_nothing_behind(server, overrides, tmp_path, caplog):
    (folder := tmp_path / "deep/model").mkdir(parents=True)

    async def work(learner):
        server.listed, server.cuts = lambda urls: urls | {"../outside": urls["adapter_config.json"]}, 1
        await learner.export(folder)
        assert not (folder / "../outside").exists() and server.calls.count("download") == 3
        server.listed = lambda urls: urls | {"adapter_config.json": (folder / "adapter_config.json").as_uri()}
        with pytest.raises(Fault, match="is not an HTTP one"):
            await learner.export(folder)
        await learner.save(tmp_path)
        for _ in range(2):
            await learner.forget(tmp_path)
        server.faults["forward_backward"] = ["the row is too long"]
        with pytest.raises(Fault, match="the row is too long"):
            await learner.step([FIRST])
        server.norm_name = "skyrl.ai/grad_norm"
        with pytest.raises(Misconfigured, match=r"Set backend\.dialect=skyrl"):
            await learner.step([FIRST])
        assert len(server.stored) == 1  # of the export that failed

    with_learner(overrides, work)
    assert not server.stored and server.sessions == {"s0": "finished"} and "MAY STILL HOLD" not in caplog.text


def test_an_archive_gives_two_plain_files_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tinker", ModuleType("tinker"))
    unpack = runpy.run_path(str(Path(__file__).parents[1] / "rlexp_tinker/service.py"))["unpack"]
    (folder := tmp_path / "model").mkdir()

    def packed(*members):
        with tarfile.open(tmp_path / "archive", "w") as archive:
            for name, kind in members:
                member = tarfile.TarInfo(name)
                member.type, member.linkname = kind, "outside"
                archive.addfile(member, io.BytesIO())
        return tmp_path / "archive"

    plain = [(name, tarfile.REGTYPE) for name in ("../outside", "../adapter_model.safetensors", "adapter_config.json")]
    unpack(packed(*plain, ("link", tarfile.SYMTYPE)), folder)
    found = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*")}
    assert found == {"archive", "model", "model/adapter_config.json", "model/adapter_model.safetensors"}
    with pytest.raises(ValueError, match=r"has no file adapter_config\.json"):
        unpack(packed(*plain[:2], ("adapter_config.json", tarfile.SYMTYPE)), folder)


@pytest.mark.slow
def test_a_download_that_is_always_cut_is_no_export(server, overrides, tmp_path):
    server.cuts = 3
    with pytest.raises(Fault, match="could not be downloaded: it was cut short"):
        with_learner(overrides, lambda learner: learner.export(tmp_path))
    assert not server.stored


@pytest.mark.slow
def test_what_cannot_be_deleted_is_named(server, overrides, tmp_path, caplog):
    server.faults["delete"] = [400, 400]
    with_learner(overrides, lambda learner: learner.export(tmp_path))
    assert (tmp_path / "adapter_model.safetensors").is_file()
    assert f"tinker checkpoint delete {next(iter(server.stored))}" in caplog.text
    assert server.sessions == {"s0": "finished"}


@pytest.mark.slow
def test_a_lost_checkpoint_another_model_and_a_silent_server_are_named(server, overrides, tmp_path):
    write_json(tmp_path / "remote.json", {"updates": 1, "state": {"path": "tinker://a/weights/b"}})
    with pytest.raises(Misconfigured, match="has no tinker://a/weights/b"):
        with_learner(overrides, lambda learner: learner.load(tmp_path))
    server.base = "Qwen/Qwen3-8B"
    with pytest.raises(Misconfigured, match=r"model\.name to one of: Qwen/Qwen3-8B"):
        with_learner(overrides, lambda learner: learner.publish(0))
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Misconfigured, match="a request in 1 s"):
        there = [f"backend.base_url=http://127.0.0.1:{silent.getsockname()[1]}", "backend.connect_timeout=1"]
        with_learner([*overrides, *there], lambda learner: learner.publish(0))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["create_model", "save_weights"])
def test_a_run_killed_during_a_request_releases_what_it_made(toy, server, overrides, route):
    server.faults[route] = [lambda: (driver.kill(), time.sleep(2))]
    driver = subprocess.Popen([*RLEXP, *toy, *overrides, *SHORT, "trainer.steps=1"])
    assert driver.wait(300) == -9
    wait_for(lambda: server.sessions == {"s0": "finished"})
    assert server.models and not server.stored and ("delete" in server.calls) == (route == "save_weights")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("trainer.lora_rank=0", "set: trainer.lora_rank=16"),
        ("trainer.lora_rank=8", "set: trainer.lora_alpha=32"),
        ("trainer.lora_targets=[q_proj] sampler.temperature=0.6", "trainer.lora_targets, sampler.temperature"),
        ("backend.dialect=skyrl", "needs your server's address"),
        ("backend.base_url=localhost:8000", "base_url"),
        (
            "backend.dialect=skyrl backend.base_url=http://127.0.0.1:1 trainer.max_staleness=1",
            "set: trainer.max_staleness=0 trainer.max_grad_norm=0",
        ),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(words, cause):
    with pytest.raises(UserError, match=cause):
        load_settings(["backend=tinker", *words.split()])
