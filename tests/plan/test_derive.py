"""Settings that are derived: the rules against published recipes, and what a run does with them."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import data, lines, summary, write, write_rows
from shapes import shaped
from transformers import AutoConfig

from rlexp.core.models import Model
from rlexp.jobs.train import display
from rlexp.launch.slurm import scheduler
from rlexp.models.chat import ChatFormat
from rlexp.models.vllm import probe
from rlexp.plan import facts, rules
from rlexp.plan.overrides import load_settings

GPU = ["cluster.gpu_gb=80", "backend.gpus=1"]


@pytest.fixture(autouse=True)
def _no_gpu_here(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(probe, "obstacle", lambda python: None)
    monkeypatch.setattr(scheduler, "installed", lambda: False)


def sums(count=8000):
    rows = [{"problem": f"What is {n} + {n}?", "answer": 2 * n} for n in range(count)]
    return ["env=math", f"env.path={write_rows('sums.jsonl', rows)}"]


def planned(rlexp, *job):
    done = rlexp(*job, "dry_run=true")
    assert done.status == 0, done.err
    found = re.findall(r"(?m)^  ([\w.]+) = (?:≤ )?(\S+) +\S", done.out)
    return {
        key: value if value.isalpha() and value not in ("true", "false") else json.loads(value) for key, value in found
    }


def config(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


# Published: all weights train at about 1e-5 below 0.4B (MaxRL), and at 1e-6 from 1.5B on (prime-rl). LoRA on a 4B
# takes 1e-5 (prime-rl). A step on GPUs has 256 to 1,024 episodes, and a thinking model 4,096 tokens or more.
@pytest.mark.parametrize(
    ("size", "machine", "lr", "episodes", "limit", "steps", "checkpointing", "pack", "parallel"),
    [
        ("135m", ["cluster.memory_gb=24"], 2e-5, 32, 512, 20, False, 1024, "ddp"),
        ("1.5b", GPU, 1e-6, 256, 2048, 225, False, 8192, "ddp"),
        ("4b", [*GPU, "trainer.lora_rank=32"], 1e-5, 256, 8192, 225, False, 8192, "ddp"),
        ("7b", [*GPU, "backend.gpus=8"], 1e-6, 1024, 2048, 100, False, 4096, "fsdp"),
    ],
)
def test_the_values_follow_the_published_recipes(
    rlexp, size, machine, lr, episodes, limit, steps, checkpointing, pack, parallel
):
    found = planned(rlexp, shaped(size), *sums(), *machine)
    assert (found["trainer.lr"], 8 * found["trainer.tasks_per_step"]) == (lr, episodes)
    assert (found["sampler.max_tokens"], found["trainer.steps"]) == (limit, steps)
    assert (found["trainer.gradient_checkpointing"], found["trainer.pack_tokens"]) == (checkpointing, pack)
    assert found["backend.parallel"] == parallel


def test_the_rate_falls_with_size_through_the_published_points():
    sizes = [1e6, 135e6, 360e6, 494e6, 600e6, 1e9, 1.5e9, 72e9, math.inf]
    assert list(map(rules.full_rate, sizes)) == [2e-5, 2e-5, 1e-5, 5e-6, 3e-6, 2e-6, 1e-6, 1e-6, 1e-6]


def test_a_model_whose_thinking_is_off_gets_no_room_for_it(rlexp):
    job = [shaped("4b"), *sums(100), *GPU, "trainer.lora_rank=8", "model.chat_template_kwargs.enable_thinking=false"]
    assert planned(rlexp, *job)["sampler.max_tokens"] == 2048


def test_a_given_value_wins_and_the_others_follow_it(rlexp):
    given = ["trainer.lr=3e-4", "trainer.tasks_per_step=100", "sampler.max_tokens=16000", "trainer.epochs=0.5"]
    found = planned(rlexp, shaped("1.5b"), *sums(), *GPU, *given)
    assert not {"trainer.lr", "trainer.tasks_per_step", "sampler.max_tokens"} & found.keys()
    assert (found["trainer.steps"], found["trainer.gradient_checkpointing"]) == (36, True)


def test_a_toys_settings_hold_for_that_toy_alone(rlexp):
    def tuned(*job):
        found = planned(rlexp, *job)
        return [found[key] for key in ("sampler.max_tokens", "trainer.lr", "trainer.steps", "trainer.tasks_per_step")]

    assert tuned(shaped("135m")) == [12, 1e-5, 60, 4]
    assert tuned(shaped("135m"), "trainer.lora_rank=16") == [12, 1e-4, 60, 4]
    assert tuned(shaped("4b"), *GPU, "trainer.lora_rank=16") == [8192, 1e-5, 100, 32]
    assert load_settings(["env=lean"], command="eval").sampler.max_tokens == 12
    assert load_settings(["env=lean", "env.path=own.jsonl"], command="eval").sampler.max_tokens == 512


def test_the_real_theorems_get_a_limit_that_their_proofs_fit(rlexp, smol, lean_installed):
    job = ["env=lean", f"env.path={data('lean-core-tpil/theorems.jsonl')}"]
    chat = ChatFormat(Model(name=smol))
    env = load_settings(job).env
    lengths = [len(chat.encode(env.demonstration(task))) + 1 for task in env.tasks("train")]
    limit = rules.limit_for_demonstrations(rules.TaskFacts(demonstrations=lengths)).value
    proofs = [len(chat.encode(proof)) + 1 for row in lines(job[1].partition("=")[2]) for proof in row["proofs"]]
    assert sum(length <= limit for length in proofs) >= 0.95 * len(proofs)
    assert re.search(r"\d+ of \d+ demonstrations do not fit", rlexp("preflight", *job, "sampler.max_tokens=12").err)


def test_what_cannot_fit_is_refused_with_overrides_that_do(rlexp):
    job = [shaped("7b"), *sums(100), *GPU, "dry_run=true"]
    done = rlexp(*job)
    assert (done.status, "the update takes about 1" in done.err) == (2, True)
    ways = re.search(r"It would fit with (.*)\.", done.err)[1].split(", or with ")
    assert [way.split()[0] for way in ways] == ["trainer.lora_rank=16", "backend.gpus=2"]
    assert [rlexp(*job, *way.split()).status for way in ways] == [0, 0]


def test_a_run_that_cannot_fit_writes_nothing(rlexp, toy, monkeypatch):
    monkeypatch.setattr(facts, "memory_bytes", lambda: 5e8)
    done = rlexp(*toy)
    assert (done.status, "It needs a smaller model" in done.err, Path("run").exists()) == (2, True, False)


def test_a_run_that_has_trained_is_only_warned(rlexp, toy, monkeypatch):
    assert rlexp(*toy).status == 0
    monkeypatch.setattr(facts, "memory_bytes", lambda: 5e8)
    done = rlexp("resume=run", "trainer.steps=4")
    assert (done.status, "does not fit in memory" in done.err) == (0, True)


def test_a_prompt_that_is_left_out_takes_no_memory(rlexp, tiny):
    rows = write_rows("a.jsonl", [{"prompt": f"{n:02}" * (2000 if n % 9 else 1), "answer": "a"} for n in range(90)])
    out = rlexp("env=dataset", f"env.path={rows}", f"model.name={tiny}", "sampler.max_tokens=9", "dry_run=true").out
    assert "of a 20-token row" in out


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma3n_text", "gemma4_text", "gpt_oss", "lfm2", "qwen3_moe", "gpt2"])
def test_other_architectures_have_a_shape(kind):
    AutoConfig.for_model(kind).save_pretrained("model")
    shape = facts.shape_of(load_settings(["model.name=./model"]))
    maybe = ("quantizable", "in_experts", "routed", "recurrent")
    assert all(isinstance(size, int) and size > 0 for name, size in vars(shape).items() if name not in maybe)


def test_the_plan_fits_a_screen_and_says_what_the_run_will_see(rlexp, tiny):
    rows = [{"prompt": f"{n}\n" + "word\n" * 100, "answer": "yes"} for n in range(200)]
    job = ["env=dataset", f"env.path={write_rows('a.jsonl', rows)}", "trainer.steps=9", "trainer.tasks_per_step=10"]
    out = rlexp(*job, f"model.name={tiny}", "dry_run=true").out
    assert len(out.splitlines()) <= 50
    assert "trainer.steps=9" in out and "180 training tasks. The run draws 90: 50% of them" in out
    assert "20 held-out tasks" in out and "too few to show a gain below about 0.22" in out


def test_epochs_need_tasks_that_end(rlexp, tiny):
    source = "import itertools, rlexp\nclass Count(rlexp.Environment):\n  most: int | None = None\n"
    source += "  def verify(self, episode): return 0\n  def tasks(self, split):\n"
    source += "    numbers = itertools.islice(itertools.count(), self.most if split == 'train' else 2)\n"
    write("own.py", source + "    return (rlexp.Task(prompt=f'{split} {n}') for n in numbers)")
    job = ["env=own.py:Count", f"model.name={tiny}", "trainer.epochs=2", "trainer.tasks_per_step=7"]
    assert planned(rlexp, *job, "env.most=300")["trainer.steps"] == 86
    assert "may be endless" in rlexp(*job, "dry_run=true").err


def test_an_odd_value_is_told_of_auto(rlexp):
    assert "trainer.steps='Auto': must be a valid integer, or auto." in rlexp("trainer.steps=Auto").err


def test_a_key_that_another_names_keeps_a_number():
    settings = load_settings(["eval.every=${trainer.steps}"])
    assert (settings.run.eval.every, settings.tree["trainer"]["steps"], settings.tree["trainer"]["lr"]) == (
        60,
        60,
        "auto",
    )


def test_other_environments_and_sources_get_limits_of_their_own(rlexp, tiny):
    labels = write_rows("labels.jsonl", [{"prompt": f"Ticket {n}", "answer": "bug"} for n in range(40)])
    found = planned(rlexp, f"model.name={tiny}", "env=dataset", f"env.path={labels}", "eval.envs=[countdown]")
    assert (found["sampler.max_tokens"], found["eval.envs.countdown.max_tokens"]) == (32, 512)
    found = planned(
        rlexp, f"model.name={tiny}", f"sources={{arithmetic:1,countdown:1,own:{{env:dataset,path:{labels}}}}}"
    )
    assert [found[f"sources.{name}.max_tokens"] for name in ("arithmetic", "countdown", "own")] == [12, 512, 32]


@pytest.fixture
def own_job(tiny):
    """Its reward has signal from the start, and nothing is tuned."""
    rows = [{"prompt": f"Say {n}"} for n in range(60)]
    job = [
        "env=dataset",
        f"env.path={write_rows('a.jsonl', rows)}",
        "env.suggested.max_tokens=20",
        "env.on_limit=score",
    ]
    return [*job, "reward=format", "reward.pattern=[0-9]", f"model.name={tiny}", "tracker=none", "output_dir=run"]


def test_a_run_saves_what_it_derived_and_a_resume_keeps_it(rlexp, own_job, monkeypatch):
    done = rlexp(*own_job, "trainer.steps=2")
    assert done.status == 0, done.err
    derived, saved = summary()["derived"], config()
    assert {"trainer.lr", "sampler.max_tokens", "trainer.warm_start", "eval.tasks"} <= derived.keys()
    for key, choice in derived.items():
        group, name = key.split(".")
        assert saved[group][name] == choice["value"] != "auto"
        assert re.search(rf"{key} = \S+ +{re.escape(choice['reason'])}", done.out)
    assert re.search(r"The run should take about \d+ min, and [\d.]+ GB of disk", done.out)
    piloted = {line["task_id"] for line in lines("run/pilot.jsonl")}
    assert piloted and not piloted & {line["task_id"] for line in lines("run/episodes/eval.jsonl")}

    monkeypatch.setattr(rules, "RATES", ((1, 1.0), (2, 1.0)))
    for job in (["resume=run", "trainer.steps=3"], [*own_job, "resume=run", "trainer.steps=4"]):
        done = rlexp(*job)
        assert (done.status, "Pilot" in done.out) == (0, False), done.err
    assert (config()["trainer"]["lr"], summary()["derived"]) == (saved["trainer"]["lr"], derived)


def test_no_pilot_runs_when_nothing_is_left_for_it(rlexp, own_job):
    done = rlexp(*own_job, "trainer.steps=2", "sampler.max_tokens=8", "trainer.warm_start=0")
    assert (done.status, "Pilot" in done.out, Path("run/pilot.jsonl").exists()) == (0, False, False)


@pytest.mark.slow
def test_the_seeds_of_a_sweep_get_the_same_values(rlexp, own_job):
    assert rlexp("-m", *own_job, "trainer.epochs=1", "seed=0,1").status == 0
    assert summary("run/0")["derived"] == summary("run/1")["derived"] != {}
    # What the first job found holds even where the second would find something else, as on another machine.
    (file,) = Path("run/derived").glob("*-rules.json")
    file.write_text(file.read_text().replace("2e-05", "7e-05"))
    shutil.rmtree("run/1")
    assert (rlexp("resume=run").status, config("run/1")["trainer"]["lr"]) == (0, 7e-5)
    assert "0 of 2 jobs to run" in rlexp("resume=run").out


def test_a_run_from_before_anything_was_derived_resumes_as_it_was(rlexp, tiny):
    rows = write_rows("a.jsonl", [{"prompt": f"Ticket {n}", "answer": "bug"} for n in range(40)])
    job = ["env=dataset", f"env.path={rows}", f"model.name={tiny}", "sampler.max_tokens=8", "output_dir=run"]
    assert rlexp(*job, "trainer.steps=1", "trainer.warm_start=0").status == 0
    saved, old = config(), summary()
    del saved["trainer"]["warm_start"], saved["trainer"]["epochs"], saved["env"]["suggested"], saved["env"]["examples"]
    del old["derived"], old["pilot"], old["warm_start"]
    Path("run/config.yaml").write_text(yaml.safe_dump(saved))
    Path("run/summary.json").write_text(json.dumps(old))
    for steps, words in ((2, []), (3, job)):
        assert rlexp(*words, "resume=run", f"trainer.steps={steps}").status == 0
    assert (summary()["steps"], summary()["warm_start"], config()["trainer"]["warm_start"]) == (3, None, 0)


def test_an_evaluation_shows_its_progress(rlexp, toy, monkeypatch):
    monkeypatch.setattr(display, "QUIET_SECONDS", -1)
    assert "evaluated 9 of 16 held-out tasks" in rlexp(*toy).out
    shown = display.Display(steps=5, done=0)
    with shown.evaluating(4) as task_done:
        task_done()
        assert [(task.completed, task.total) for task in shown.bar.tasks] == [(0, 5), (1, 4)]
