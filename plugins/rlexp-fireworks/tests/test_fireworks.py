"""The real SDK, in its own Python, against a stand-in for Fireworks."""

import asyncio
import json
import os
import subprocess
import threading
from contextlib import asynccontextmanager
from dataclasses import replace
from inspect import getfile
from pathlib import Path

import pytest
from fireworks_stand_in import DROP, KEY, MODEL, SHAPE, StandIn
from helpers import RLEXP, assert_counts_add_up, lines, need, summary, wait_for
from rlexp_fireworks import Fireworks

from rlexp import BackendContract, Fault, UserError
from rlexp.core.files import write_json
from rlexp.jobs.check.backend import ASKED, FIRST, SECOND
from rlexp.plan.overrides import load_settings

slow = pytest.mark.slow


@pytest.fixture
def server(tiny, tmp_path, monkeypatch):
    need(
        "rlexp/fireworks" in Fireworks.model_construct().interpreter,
        "The SDK of Fireworks is not installed: run `rlexp install fireworks`",
    )
    monkeypatch.setenv("FIREWORKS_API_KEY", KEY)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with StandIn(tiny, tmp_path / "fireworks") as server:
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
    assert not server.held() and not server.strays and "telemetry" not in server.calls


@pytest.fixture
def backend(server):
    names = [f"backend.base_model={MODEL}", f"backend.training_shape={SHAPE}", "backend.settle_time=0"]
    return ["backend=fireworks", f"backend.base_url={server.url}", *names, "trainer.lora_rank=4"]


@pytest.fixture
def overrides(tiny, backend):
    return [f"model.name={tiny}", *backend]


@asynccontextmanager
async def learner_of(*overrides):
    contract = BackendContract()
    async with contract._learner(contract._settings(overrides)) as (learner, _):
        yield learner


async def sampler_of(learner):
    from rlexp import RemoteSampler

    return await RemoteSampler().open(await learner.publish(0), None)


def publish(*overrides):
    async def main():
        async with learner_of(*overrides) as learner:
            await learner.publish(0)

    asyncio.run(main())


@slow
class TestFireworks(BackendContract):
    pass


def test_a_run_trains_and_resumes_in_a_new_job(rlexp, toy, backend, server):
    job = [*toy, *backend, "sampler.max_tokens=2", "trainer.steps=1", "eval.tasks=2", "backend.idle_timeout=600"]
    assert (rlexp(*job).status, server.held()) == (0, [])
    assert (rlexp("resume=run", "trainer.steps=2").status, server.held()) == (0, [])
    first, second = server.jobs.values()
    assert (first.trainer.updates, second.trainer.updates) == (1, 1)
    assert {int(state["step"]) for state in second.trainer.optimizer.state.values()} == {2}
    assert all(
        job.asked["inactivityTimeout"] == "600s" and job.deployment.asked["forTraining"] for job in (first, second)
    )
    assert [line["logprob_gap/max"] < 1e-4 for line in lines("run/metrics.jsonl")] == [True, True]
    assert json.loads(Path("run/model/adapter_config.json").read_text())["r"] == 4 and summary()["episodes"]["trained"]
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert_counts_add_up()


@slow
def test_a_run_may_sample_while_it_trains_and_its_export_rents_nothing(rlexp, toy, backend, server):
    assert rlexp(*toy, *backend, "sampler.max_tokens=2", "eval.tasks=2", "trainer.max_staleness=1").status == 0
    assert rlexp("export", "run", "output_dir=plain").status == 0
    assert Path("plain/model.safetensors").is_file() and len(server.jobs) == 1 and len(lines("run/metrics.jsonl")) == 3


@pytest.mark.parametrize("loss", ["ppo", pytest.param("cispo", marks=slow), pytest.param("sft", marks=slow)])
def test_an_update_is_that_of_trl(tiny, backend, loss):
    sampled = [replace(FIRST, logprobs=[-9, -5.5, -4]), SECOND]
    again = [replace(row, old_logprobs=[-6.5, -5.6, -5][: len(row.positions)]) for row in sampled]
    chosen = "trainer=sft" if loss == "sft" else f"trainer.loss={loss}"
    job = [f"model.name={tiny}", chosen, "trainer.weight_decay=0.5", "trainer.lora_alpha=6"]

    async def main(*backend):
        async with learner_of(*job, *backend) as learner:
            return [await learner.step(rows) for rows in (sampled, again, again, sampled)]

    for theirs, ours in zip(asyncio.run(main(backend[-1])), asyncio.run(main(*backend)), strict=True):
        del ours["tokens/computed"]
        assert "grad_norm" in ours and ours == pytest.approx({name: theirs[name] for name in ours}, abs=1e-4)


@slow
def test_every_call_is_tried_again_and_none_acts_twice(overrides, server, tmp_path):
    limited = ("accounts", "create_session", "forward", "hot_load", "completions", "checkpoints", "delete_deployment")
    down = ("shape", "get_job", "retrieve_future", "promote", "download_urls", "download", "delete_job")
    server.before = {name: [429] for name in limited} | {name: [503] for name in down}
    server.after = {name: [502] for name in ("create_job", "create_deployment", "forward_backward", "optim_step")}
    for name in (*server.after, "accounts", "shape", "get_job", "get_deployment", "hot_load", "checkpoints"):
        server.before.setdefault(name, []).append(DROP)
    for name in ("completions", "delete_job", "delete_deployment"):
        server.before[name].append(DROP)
    server.broken = {"cut stream"}

    async def main():
        async with learner_of(*overrides) as learner:
            await learner.step([FIRST])
            await BackendContract()._agrees(learner, await sampler_of(learner), 0)
            await learner.save(tmp_path)
            assert len(next(iter(server.jobs.values())).listed) == 2
            await learner.export(tmp_path)

    asyncio.run(main())
    assert not [name for left in (server.before, server.after) for name in left if left[name]] and not server.broken
    assert [job.trainer.updates for job in server.jobs.values()] == [1] and Path("adapter_model.safetensors").is_file()


@slow
def test_a_checkpoint_is_recorded_under_the_name_that_it_keeps(overrides, server, tmp_path):
    async def main():
        async with learner_of(*overrides, "backend.settle_time=0.5") as learner:
            for rows in ([FIRST], [], [FIRST]):
                await learner.step(rows)
                server.broken = {"slow upload"}
                await learner.save(tmp_path)
                names.append(json.loads(Path("remote.json").read_text())["state"]["checkpoint"])

    names = []
    asyncio.run(main())
    assert names == ["step-1", "step-1", "step-2"]


@slow
def test_a_checkpoint_that_is_never_listed_is_not_recorded(overrides, server, tmp_path):
    async def main():
        settings = load_settings([*overrides, "backend.timeout=4"])
        learner = await settings.backend.open(settings.job, None)
        try:
            await asyncio.wait_for(learner.save(tmp_path), 120)
        finally:
            await learner.close()

    server.broken = {"never listed"}
    with pytest.raises(Fault, match="does not list it"):
        asyncio.run(main())
    assert not Path("remote.json").exists()


@slow
def test_the_protobuf_wire_can_carry_a_row(server):
    """The stand-in does not speak that wire, which the SDK prefers."""
    code = (
        "from fireworks.training.sdk._wire import codec; from gradients import _datum;"
        "data = [_datum({'ids': [5, 6, 7], 'positions': [2]}, [-1])]; codec.check_training_data(data);"
        "codec.encode_training_request(seq_id=1, data=data, loss_fn='cross_entropy', loss_fn_config=None)"
    )
    subprocess.run(
        [Fireworks.model_construct().interpreter, "-c", code],
        cwd=Path(getfile(Fireworks)).parent,
        check=True,
        timeout=120,
    )


@slow
def test_a_wrong_key_is_one_line(rlexp, toy, backend, server, monkeypatch):
    monkeypatch.setenv("FIREWORKS_API_KEY", "fw-wrong-key")
    done = rlexp(*toy, *backend)
    assert done.status == 2 and "HTTP 401" in done.err and "as FIREWORKS_API_KEY" in done.err.splitlines()[-1]
    assert "fw-wrong-key" not in done.err and not server.jobs


@slow
@pytest.mark.parametrize(
    ("word", "cause"),
    [
        (f"backend.training_shape={SHAPE}x", "was not found.*Check backend.training_shape"),
        ("backend.training_shape=accounts/fireworks/trainingShapes/tiny-full", "is not for LoRA"),
        (f"backend.base_model={MODEL}x", "is for another model.*Check backend.base_model"),
    ],
)
def test_a_wrong_name_rents_nothing(overrides, server, word, cause, caplog):
    with pytest.raises(UserError, match=cause):
        publish(*overrides, word)
    assert not server.jobs and "MAY STILL HOLD" not in caplog.text


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        pytest.param("job FAILED", "start the trainer job rlexp-.*no GPUs", marks=slow),
        pytest.param("create_model", "set up the model.*out of memory", marks=slow),
        pytest.param("deployment", "start the deployment rlexp-.*FAILED", marks=slow),
        ("hot_load", "into the deployment rlexp-.*Hotload failed.*Resume the run"),
    ],
)
def test_a_failure_on_the_way_up_releases_all(overrides, server, broken, cause):
    server.broken = {broken}
    with pytest.raises(Fault, match=cause):
        publish(*overrides)
    assert server.jobs and not server.held()


@slow
def test_a_failed_backward_pass_is_not_stepped_on(overrides, server):
    async def main():
        async with learner_of(*overrides) as learner:
            await learner.step([FIRST])

    server.broken = {"forward_backward"}
    with pytest.raises(Fault, match=r"make an update.*out of memory"):
        asyncio.run(main())
    assert "optim_step" not in server.calls


@slow
@pytest.mark.parametrize("call", ["create_job", "create_deployment"])
def test_a_cancel_deletes_what_is_still_being_created(overrides, server, call):
    async def main():
        async with learner_of(*overrides) as learner:
            opening = asyncio.create_task(learner.publish(0))
            await asyncio.to_thread(wait_for, lambda: call in server.calls)
            opening.cancel()
            threading.Timer(2, server.gates[call].set).start()

    server.gates[call] = threading.Event()
    asyncio.run(main())
    assert server.jobs and not server.held() and server.calls[-1] == "delete_job"
    assert ("delete_deployment" in server.calls) == (call == "create_deployment")


@slow
@pytest.mark.parametrize(("broken", "call"), [("job PENDING", "get_job"), ("", "completions")])
def test_a_killed_run_releases_all(toy, backend, server, broken, call):
    server.broken = {broken}
    with subprocess.Popen([*RLEXP, *toy, *backend]) as driver:
        try:
            wait_for(lambda: call in server.calls, 400, of=driver)
            assert len(server.held()) == (1 if broken else 2)
        finally:
            driver.kill()
    wait_for(lambda: not server.held())


@slow
@pytest.mark.parametrize(("statuses", "cause"), [([403], "out of order"), ([503] * 99, "did not delete it in time")])
def test_a_failed_release_names_what_is_left(overrides, server, caplog, statuses, cause):
    server.before["delete_deployment"] = list(statuses)
    publish(*overrides, "backend.close_timeout=10")
    (name,) = server.deployments
    assert f"accounts/me/deployments/{name}" in caplog.text and cause in caplog.text
    assert server.held() == [f"deployment {name}"] and "rlorTrainerJobs" not in caplog.text
    server.deployments.clear()


@slow
def test_an_expired_checkpoint_rents_nothing(overrides, server, tmp_path):
    async def main():
        async with learner_of(*overrides) as learner:
            await learner.load(tmp_path)

    write_json(Path("remote.json"), {"updates": 1, "state": {"job": "gone", "checkpoint": "step-1"}})
    with pytest.raises(UserError, match="for a limited time"):
        asyncio.run(main())
    assert not server.jobs


@slow
def test_a_reply_has_the_logprobs_that_were_sampled_or_is_a_fault(overrides, server):
    async def main():
        async with learner_of(*overrides) as learner:
            sampler, asked = await sampler_of(learner), replace(ASKED, temperature=0.01, stop_ids=frozenset({1}))
            assert sampler.context == 512
            cold, greedy = await sampler.sample(asked), await sampler.sample(replace(asked, temperature=0))
            assert cold.ids[0] == greedy.ids[0] and cold.logprobs[0] > -1 > greedy.logprobs[0]
            for broken, cause in causes.items():
                server.broken = {broken}
                with pytest.raises(Fault, match=cause):
                    await sampler.sample(asked)
            server.before["completions"] = [400]
            with pytest.raises(Fault, match=r"HTTP 400.*out of order"):
                await sampler.sample(asked)

    causes = {"adds BOS": "other tokens", "no sampling_logprob": "did not give", "no stop token": "without a stop"}
    asyncio.run(main())


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("trainer.lora_rank=0", "set: trainer.lora_rank=32"),
        ("trainer.lora_alpha=1.5", "set: trainer.lora_alpha=2"),
        ("trainer.lora_targets=[q_proj]", "cannot honour trainer.lora_targets"),
        ("sampler.temperature=0.6", "cannot honour sampler.temperature"),
        ("backend.idle_timeout=20000", "backend.idle_timeout"),
        ("backend.base_model=Qwen/Qwen3-8B", "backend.base_model"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(word, cause):
    with pytest.raises(UserError, match=cause):
        load_settings(["backend=fireworks", f"backend.base_model={MODEL}", f"backend.training_shape={SHAPE}", word])


def test_a_dry_run_asks_for_what_is_missing_and_calls_nothing(rlexp, toy, backend, server, monkeypatch):
    assert rlexp(*toy, *backend, "dry_run=true").status == 0
    assert "backend.training_shape=" in rlexp(*toy, *backend[:2], "dry_run=true").err
    monkeypatch.delenv("FIREWORKS_API_KEY")
    assert "Export it as FIREWORKS_API_KEY" in rlexp(*toy, *backend, "dry_run=true").err and not server.calls
