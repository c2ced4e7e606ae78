"""Every recipe in experiments/."""

import asyncio
import re
import signal
import subprocess
from dataclasses import replace

import pytest
from harbor_tasks import make_task
from helpers import lines, make_model, summary, write_rows

from rlexp.config import registry
from rlexp.core.models import Model
from rlexp.jobs.train.loop import Loop
from rlexp.models.chat import ChatFormat
from rlexp.plan import facts, plan
from rlexp.plan.compose import compose
from rlexp.plan.memory import Shape
from rlexp.plan.overrides import load_settings
from rlexp.plan.placement import Placement

pytestmark = pytest.mark.long

# Each at its paper's scale, with the GPUs that it asks for.
PUBLISHED = {"loop_agent": 8, "memory_agent": 32, "expert_router": 8, "deepscaler": 8, "deepcoder": 32, "deepswe": 64}
SMALL = sorted(registry.choices("experiment", registry.folders()).keys() - PUBLISHED.keys())
HEAVY = ("agents_sdk", "langgraph_agent", "lean_long")
SHRUNK = ["trainer.tasks_per_step=1", "trainer.group_size=2", "eval.tasks=2", "output_dir=run"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in HEAVY)) for name in SMALL])
def test_every_small_recipe_runs_when_shrunk(rlexp, tmp_path, name, lean_installed):
    model = make_model(tmp_path / "model", max_position_embeddings=4096)
    others = [f"models.{other}.name={model}" for other in compose([f"experiment={name}"]).get("models", ())]
    done = rlexp(f"experiment={name}", f"model.name={model}", "trainer.steps=1", *SHRUNK, *others)
    assert (done.status, summary()["steps"]) == (0, 1), done.err


@pytest.mark.parametrize(("name", "gpus"), PUBLISHED.items())
def test_a_published_recipe_yields_a_slurm_script(rlexp, monkeypatch, name, gpus):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    own = [f"env.path={write_rows('rows.jsonl', [{'prompt': '?', 'answer': '!'}])}"] * (name == "expert_router")
    own += [f"env.path={make_task('tasks/one').parent}"] * (name == "deepswe")
    assert name != "expert_router" or "Set env.path" in rlexp("slurm", f"experiment={name}").err
    done = rlexp("slurm", f"experiment={name}", *own)
    assert f"--nodes={gpus // 8}\n" in done.out and "--gres=gpu:8" in done.out, done.err
    assert subprocess.run(["bash", "-n"], input=done.out, text=True).returncode == 0


@pytest.mark.parametrize(
    ("name", "billions", "layers", "hidden", "heads", "kv_heads", "inner", "context"),
    [
        ("loop_agent", 7.6, 28, 3584, 28, 4, 18944, 32768),
        ("memory_agent", 7.6, 28, 3584, 28, 4, 18944, 32768),
        ("expert_router", 8.2, 36, 4096, 32, 8, 12288, 40960),
        ("deepscaler", 1.8, 28, 1536, 12, 2, 8960, 131072),
        ("deepcoder", 14.8, 48, 5120, 40, 8, 13824, 131072),
        ("deepswe", 32.8, 64, 5120, 64, 8, 25600, 40960),
    ],
)
def test_a_published_recipe_is_estimated_to_fit_80_gb(
    tiny, monkeypatch, name, billions, layers, hidden, heads, kv_heads, inner, context
):
    settings = load_settings([f"experiment={name}", "cluster.gpu_gb=80", *["env.path=."] * (name == "expert_router")])
    layout = Placement(learner_gpus=PUBLISHED[name], ranks=PUBLISHED[name], sampler=settings.sampler, reason="")
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "inner": inner, "context": context}
    count = int(billions * 1e9)
    shape = Shape(parameters=count, adapted=0, vocabulary=152064, cached=256 * layers * kv_heads, **sizes)
    monkeypatch.setattr(facts, "shape_of", lambda settings: shape)
    found = facts.gather_facts(settings, None, layout, ChatFormat(Model(name=tiny)))
    found = replace(found, context=context, footprint=replace(found.footprint, prompt_tokens=4096))
    monkeypatch.setattr(plan, "gather_facts", lambda *_: found)
    estimate = asyncio.run(plan.make_plan(settings, layout, None, None, {})).check_memory()
    assert re.search("vLLM (with the resting learner )?takes about", estimate)


@pytest.mark.parametrize("name", ["deepscaler", "deepcoder", "deepswe"])
def test_a_published_recipe_trains_two_steps_when_shrunk(rlexp, tmp_path, bubblewrap, name):
    rows = [{"problem": f"Print {n}.", "answer": n, "tests": [{"input": "", "output": str(n)}]} for n in range(4)]
    own = [f"env.path={write_rows('rows.jsonl', rows)}", "stages=[{after:1,max_tokens:6}]"]
    if name == "deepswe":
        tasks = [make_task(f"tasks/{n}", {"instruction.md": f"Greet {n}."}) for n in range(3)]
        own = [f"env.path={tasks[0].parent}", "env.image=host", "sandbox=bubblewrap"]
    model = make_model(tmp_path / "model", max_position_embeddings=4096)
    small = ["sampler.max_tokens=4", "eval.max_tokens=4", "backend.gpus=0", "runtime.type=local", "runtime.workers=0"]
    small += ["sampler.tensor_parallel=1", "sampler.gpu_memory=null", "backend.sequence_parallel=1"]
    done = rlexp(f"experiment={name}", f"model.name={model}", "trainer.steps=2", *SHRUNK, *small, *own)
    assert (done.status, summary()["steps"], summary()["episodes"].get("error")) == (0, 2, None), done.err


def test_a_recipe_on_another_back_end_says_what_to_drop(rlexp):
    job = ["experiment=deepscaler", "backend=verl", "--cfg", "job"]
    assert "drop it with '~backend.parallel'" in rlexp(*job).err
    done = rlexp("~backend.parallel", *job[:2], "trainer.kl=0", *job[2:])
    assert done.status == 0, done.err


def test_a_stop_between_two_stages_says_how_to_resume(rlexp, toy, monkeypatch):
    save = Loop.checkpoint

    async def stop_while_saving(loop):
        if loop.recorder.progress.step == 1 and not loop.stop.asked:
            signal.raise_signal(signal.SIGTERM)
        await save(loop)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "checkpoint", stop_while_saving)
        done = rlexp(*toy, *SHRUNK, "stages=[{after:1,max_tokens:3}]", "trainer.steps=2")
    assert "A new stage starts" in done.out and "saved at step 1. To continue: rlexp resume=run" in done.err
    assert (done.status, rlexp("resume=run").status, summary()["steps"]) == (1, 0, 2)


def test_a_stage_sets_the_token_limit_of_each_source_in_a_mix():
    staged = ["sources=[arithmetic,countdown]", "sampler.max_tokens=8", "stages=[{after:2,max_tokens:16}]"]
    for step, limit in ((1, 8), (2, 16)):
        settings = load_settings(staged).at(step)
        assert [source.sampler.max_tokens for source in settings.sources] == [limit] * 2


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_stages_change_the_batch_and_a_resume_starts_in_the_right_one(rlexp, toy, workers):
    stages = "stages=[{after:1,max_tokens:3,group_size:4},{after:3,max_tokens:5}]"
    job = [*toy, *SHRUNK, stages, "sampler.max_tokens=2", f"runtime.workers={workers}"]
    assert (rlexp(*job, "trainer.steps=2").status, rlexp("resume=run", "trainer.steps=4").status) == (0, 0)
    trained = lines("run/episodes/train.jsonl")
    steps = [[line["tokens"] for line in trained if line["step"] == step] for step in (1, 2, 3, 4)]
    assert [(len(tokens), max(tokens)) for tokens in steps] == [(2, 2), (4, 3), (4, 3), (4, 5)]
    assert (summary()["status"], len(lines("run/metrics.jsonl"))) == ("done", 4)
