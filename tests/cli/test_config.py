import subprocess
import sys
from pathlib import Path

import pytest
from helpers import RLEXP, lines, make_model

from rlexp.config import registry
from rlexp.plan.catalogue import entry
from rlexp.plan.overrides import load_settings
from rlexp.training import trl_backend

ENV = '''
import rlexp

class Digits(rlexp.Environment):
    """Write a digit."""

    count: int = 20
    """How many tasks."""

    def tasks(self, split):
        return [rlexp.Task(prompt=f"{split} {i}") for i in range(self.count)]

    def verify(self, episode):
        return any(letter.isdigit() for letter in episode.response)
'''
# The benchmarks are many and alike, so a few stand for them in the quick tests.
STANDING_IN = ("gsm8k", "mbpp", "bfcl", "hotpotqa", "mmmu")


def marks_of(name, option):
    if name not in STANDING_IN and entry(option):
        return [pytest.mark.slow]
    return [pytest.mark.outside] if option.source != "rlexp" or "reasoning_gym" in name else []


SHIPPED = [
    pytest.param(f"{group}={name}", marks=marks_of(name, own[0]))
    for group in registry.GROUPS
    for name, own in registry.choices(group, registry.folders()).items()
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.stepz=3", "trainer.stepz: there is no such option. Did you mean steps?"),
        ("+eval.task=3", "eval.task: there is no such option. Did you mean tasks?"),
        ("traner.steps=3", "Did you mean trainer?"),
        ("env=leen", "env=leen does not exist. Did you mean lean?"),
        ("experiment=nothing", "rlexp list experiment"),
        ("lr=1", "There is trainer.lr."),
        ("--dry-run", "dry_run=true"),
        ("model=Qwen/Qwen3-0.6B", "model.name=Qwen/Qwen3-0.6B"),
        ("trian", "Did you mean train?"),
        ("train steps", "KEY=VALUE"),
        ("trainer.steps=many", "trainer.steps='many': must be a valid integer"),
        ("trainer.steps=true", "trainer.steps=True: must be a number"),
        ("trainer.steps=0", "greater than 0"),
        ("trainer.lr=nan", "finite"),
        ("trainer.lr=-1 seed=-1", "trainer.lr=-1"),
        ("trainer.packing=dense", "'auto', 'tree' or 'flat'"),
        ("trainer.group_size=1", "every grpo advantage is 0"),
        ("sampler.temperature=0", "sampler.temperature=0"),
        ("sampler.top_p=0.9", "only for evaluation. Set eval.top_p"),
        ("eval.tasks=some", "'all'"),
        ("eval=3", "eval=3"),
        ("seed=0,1", "Add -m"),
        ("seed=${nothing}", "seed: Interpolation key 'nothing' not found"),
        ("model.name.x=3", "single value"),
        ("reward=shaped reward.terms.lenght.weight=1", "Did you mean length?"),
        ("reward=shaped reward.terms.format.pattern=(", "reward.terms.format.pattern"),
        ("reward=weighted", "Set reward.terms="),
        ("env.prompt=Add", "env.prompt names no column"),
        ("env=math env.path=none.jsonl", "no file"),
        ("model.name=./nothing", "not a folder with a config.json"),
        ("resume=nothing", "has no config.yaml"),
        ("--config-dir nothing", "not a folder"),
        ("-m seed=0,-1", "seed=-1"),
        ("score input=~nobody_here.jsonl", "no file"),
        ("env=dataset", "Set env.path"),
        ("env.prompt_file=none.txt", "env.prompt_file=none.txt: No such file"),
        ("reward=none.py:score", "There is no file"),
        ("reward=json:nothing", "json has no 'nothing'"),
        ("reward=nowhere:score", "No module named 'nowhere'"),
        ("env=json:loads", "Make it a subclass of rlexp.Environment"),
        ("trainer.loss=dapo", "ppo with a trainer.normaliser"),
        ("trainer.advantage=gae", "or FILE.py:NAME"),
        ("trainer.advantage=json:loads", "has a parameter 's'"),
        ("trainer.lora_targets=[q_proj]", "no effect without LoRA"),
        ("trainer.updates_per_step=33", "above the episodes of a step"),
        ("trainer.trl.beta=0.1", "would have no effect. Use trainer.kl"),
        ("trainer.trl.top_p=0.9", "trainer.trl.top_p would have no effect"),
        ("trainer.trl.sync_ref_model=true", "would have no effect"),
        ("trainer.trl.delta=2", "It needs several updates a step"),
        ("trainer.trl.optim=sgd trainer.trl.adam_beta1=0.5", "adam_beta1 would have no effect"),
        ("trainer.trl.adam_beta2=2", "trainer.trl.adam_beta2=2"),
        ("tracker=mlflow,neptune", "'mlflow', 'wandb' or 'tensorboard'"),
        ("checkpoint.best=true eval.tasks=0", "needs an evaluation"),
        ("checkpoint.best=gsm8k", "a name from sources or eval.envs"),
        ("reward.rubric=[a,Reaches{answer}]", "Quote each item"),
        ("env=math,gsm8k", "eval.envs=[math,gsm8k]"),
        ("eval.envs=[{env:gsm8k,path:a/test.csv},{env:gsm8k,path:b/dev.csv}]", "the name gsm8k is taken"),
        ("eval.envs=[countdwn]", "Did you mean countdown?"),
        ("eval.envs=[countdown,countdown]", "the name countdown is taken"),
        ("eval.envs=[{env:countdown,sample:2}]", "env.sample: there is no such option"),
        ("eval.envs=[{path:a.csv}]", "names no environment"),
        ("sampler.stop=[a", "is not a list"),
        ("hydra/launcher=joblib", "Add -m"),
        ("-m hydra/launcher=ray", "is not supported"),
        ("-m hydra.launcher.n_jobs=0", "must be 1 or more"),
        ("-m seed=range(0,99999999)", "at most 1,000 jobs"),
        ("export", "Set run=RUN_DIR"),
        ("export nothing", "has no config.yaml"),
        ("score", "needs input=FILE"),
        ("show leen", "Did you mean lean?"),
        ("list envz", "Did you mean env?"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(rlexp, arguments, message):
    done = rlexp(*arguments.split())
    assert (done.status, list(Path().iterdir())) == (2, [])
    assert message in done.err


def test_a_hub_model_that_cannot_be_had_is_refused(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run([*RLEXP, "model.name=nobody/nothing"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr, list(Path().iterdir())) == (2, False, [])
    assert "model.name=nobody/nothing cannot be loaded" in done.stderr


def test_a_model_without_weights_or_a_chat_template_is_refused(rlexp, tmp_path):
    for missing, message in (("model.safetensors", "cannot be loaded"), ("chat_template.jinja", "no chat template")):
        Path(make_model(tmp_path / "model"), missing).unlink()
        done = rlexp("model.name=model", "output_dir=run")
        assert (done.status, message in done.err, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize("arguments", ["--help", "list", "show lean", "trainer.stepz=1", "env=lean --cfg job"])
def test_quick_commands_import_nothing_heavy(arguments):
    code = (
        "import atexit, sys; from rlexp.cli.main import main; heavy = {'torch', 'transformers', 'mlflow', 'sympy'}; "
        "atexit.register(lambda: print('heavy:', *heavy & set(sys.modules))); main()"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments.split()], capture_output=True, text=True)
    assert done.returncode == (2 if "stepz" in arguments else 0)
    assert done.stdout.endswith("heavy:\n")


@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_choice_composes_and_can_be_shown(rlexp, choice):
    assert rlexp("show", choice).status == 0
    refused = (
        "env=tau2",
        "reward=none",
        "trainer=distill",
        "reward=weighted",
        "reward=function",
        "agent=function",
        "agent=harness",
        "backend=fireworks",
        *(f"sampler={name}" for name in ("openai", "tinker", "fireworks", "verl")),
    )
    assert rlexp(choice, "--cfg", "job").status == (2 if choice in refused else 0)


@pytest.mark.parametrize("template", [r"{problem}, in \boxed{}", "${problem}$", "{problem}", r"a\${problem}: 'b'"])
def test_a_template_needs_no_escaping(template):
    assert load_settings(["env=math", f"env.prompt={template}"]).env.prompt == template


def test_values_follow_hydras_grammar():
    settings = load_settings(["env=lean", "env.levels=[1,2]", "eval.every=${trainer.group_size}", "output_dir=007"])
    assert (settings.env.levels, settings.run.eval.every, settings.run.output_dir) == ([1, 2], 8, "007")
    assert list(load_settings(["reward=shaped", "~reward.terms.length"]).reward.terms) == ["verifier", "format"]


def test_a_users_folder_adds_choices_and_experiments(rlexp, tmp_path):
    files = {
        "trainer/mine.yaml": "\ufeff# Mine.\r\ndefaults: [dapo]\r\nlr: 3e-4\r\n",
        "trainer/broken.yaml": "a: [",
        "trainer/grpo.yaml": "type: grpo",
        "experiment/try.yaml": "# @package _global_\ndefaults:\n  - override /trainer: mine\nseed: 5\neval: {every: 2}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    settings = load_settings(["experiment=try", "eval.every=3"], [tmp_path])
    assert (settings.trainer.lr, settings.trainer.clip_high, settings.run.seed) == (3e-4, 0.28, 5)
    assert settings.run.eval.every == 3
    assert "Mine." in rlexp("list", "trainers", "-cd", tmp_path).out
    assert "broken.yaml" in rlexp("trainer=broken", "-cd", tmp_path).err
    assert "defined by both" in rlexp("-cd", tmp_path).err


def test_a_plugin_trains_and_brings_its_own_conf(rlexp, plugin, tiny):
    plugin("digits", ENV, {"rlexp.envs": {"digits": "Digits"}}, {"env/few.yaml": "# Few.\ntype: digits\ncount: 3"})
    assert load_settings(["seed=1"]).name == "arithmetic"
    assert "digits" not in sys.modules
    assert "Few. [digits]" in rlexp("list", "env").out
    assert "env.count = 20\n      How many tasks." in rlexp("show", "digits").out
    assert (
        rlexp("env=few", f"model.name={tiny}", "trainer.steps=1", "sampler.max_tokens=4", "output_dir=run").status == 0
    )
    assert len(lines("run/episodes/eval.jsonl")) == 2 * 3


def test_a_broken_plugin_and_a_clash_are_reported_and_break_nothing_else(rlexp, plugin):
    plugin("faulty", "import not_there", {"rlexp.envs": {"faulty": "Env"}}, {"env/gsm8k.yaml": "type: faulty"})
    broken, clash, listing = rlexp("env=faulty"), rlexp("env=gsm8k"), rlexp("list", "env")
    assert (broken.status, clash.status, listing.status) == (2, 2, 0)
    assert "faulty failed to import (ModuleNotFoundError: No module named 'not_there' (" in broken.err
    assert "faulty/conf/env/gsm8k.yaml" in clash.err
    assert str(registry.BUILT_IN) in clash.err
    assert listing.out.count("BROKEN") == 2
    assert rlexp("env=countdown", "--cfg", "job").status == 0


def test_untested_versions_stop_training_but_not_listing(rlexp, monkeypatch):
    monkeypatch.setattr(trl_backend, "version", lambda name: "9.0.0")
    done = rlexp()
    assert (done.status, "pip install 'trl==1.20.*'" in done.err) == (2, True)
    assert rlexp("list").status == rlexp("--cfg", "job").status == 0


def test_a_dry_run_prints_a_prompt_and_needs_no_weights(rlexp, tmp_path):
    Path(make_model(tmp_path / "model"), "model.safetensors").unlink()
    done = rlexp("model.name=model", "dry_run=true")
    assert (done.status, [path.name for path in Path().iterdir()]) == (0, ["model"])
    assert "<s><u>What is " in done.out
    assert "trainer.lr = 1e-05" in done.out


def test_dry_run_is_a_flag_though_its_name_ends_like_a_path():
    assert load_settings(["dry_run=true"]).tree["dry_run"] is True
