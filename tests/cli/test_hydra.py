"""The commands of Hydra 1.3's tutorial and of its pages on flags, grammar and folders, each in its rlexp form."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from helpers import ROOT, summary, write, write_rows
from hydra.core.config_store import ConfigStore

from rlexp.config.tree import flatten
from rlexp.launch.sweep import driver
from rlexp.plan.overrides import load_settings

GLOBAL = "# @package _global_\n"
FILES = {
    "db/mysql": "driver: mysql\nuser: omry\ntimeout: 10",
    "db/postgresql": "driver: postgresql\nuser: postgres\ntimeout: 20",
    "site/fb": "fb: {domain: facebook.com}",
    "site/google": "google: {domain: google.com}",
    "experiment/fast": f"{GLOBAL}defaults: [override /trainer: rloo]\ntrainer: {{steps: 2}}",
    "experiment/wide": f"{GLOBAL}defaults: [override /env: countdown]\ntrainer: {{group_size: 16}}",
    "experiment/grid": f"{GLOBAL}hydra: {{sweeper: {{params: {{trainer: 'grpo,rloo', seed: 'range(0,3)'}}}}}}",
    "experiment/always": f"{GLOBAL}hydra: {{mode: MULTIRUN, sweeper: {{params: {{seed: '4,5'}}}}}}",
    "experiment/placed": f"{GLOBAL}base: 3\nseed: ${{base}}\nhydra: {{run: {{dir: 'runs/${{seed}}'}}}}",
    "experiment/slip": f"{GLOBAL}sed: 3",
    "experiment/open": f"{GLOBAL}name: ???",
    "config": "defaults: [db: mysql, env: countdown, _self_]\ntrainer: {lr: 0.5}\ndb: {timeout: 30}",
    "self_first": "defaults: [_self_, db: mysql]\ndb: {timeout: 30}",
    "bare": "\ufeffenv: {type: math}\nseed: 9",
    "extends": "defaults: [config, override /trainer: rloo, override hydra/launcher: joblib]",
    "picks": "env: lean",
    "asks": "defaults: [env: '???']",
}


@pytest.fixture(autouse=True)
def _own_configs():
    for name, text in FILES.items():
        write(f"conf/{name}.yaml", text)


def config_of(rlexp, command):
    done = rlexp(*shlex.split(command), *([] if "--cfg" in command else ["--cfg", "job"]))
    assert done.status == 0, done.err
    return {key.removeprefix("variables."): value for key, value in flatten(yaml.safe_load(done.out))}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        # Your first app
        ("+db.driver=mysql +db.user=omry", {"db.driver": "mysql", "db.user": "omry"}),
        ("-cp conf", {"db.user": "omry", "db.timeout": 30, "env.type": "countdown", "trainer.lr": 0.5}),
        ("-cp conf db.user=root trainer.lr=0.1", {"db.user": "root", "trainer.lr": 0.1}),
        ("-cp conf ++db.user=root ++db.port=5 ++seed=3", {"db.user": "root", "db.port": 5, "seed": 3}),
        ("+base_lr=1e-4 'trainer.lr=${base_lr}' 'name=at ${base_lr}'", {"trainer.lr": 1e-4, "name": "at 0.0001"}),
        ("-cd conf +db=postgresql", {"db.driver": "postgresql"}),
        ("-cd conf +db=postgresql db.timeout=2", {"db.timeout": 2}),
        ("-cp conf db=postgresql env=math trainer=rloo", {"db.user": "postgres", "env.type": "math"}),
        ("-cp conf -cn self_first", {"db.timeout": 10}),
        ("-cp conf -cn self_first ~db", {"db.timeout": 30, "db.user": None}),
        ("--config-name conf/bare.yaml", {"env.type": "math", "seed": 9, "env.suggested.toy": False}),
        ("-cd conf -cn extends", {"trainer.advantage": "rloo"}),
        ("-cp conf -cn asks env=countdown", {"env.type": "countdown"}),
        ("-cd conf experiment=placed seed=5", {"base": 3, "seed": 5}),
        # Patterns
        ("-cd conf +experiment=fast", {"trainer.advantage": "rloo", "trainer.steps": 2}),
        ("-cd conf experiment=[fast,wide]", {"trainer.steps": 2, "trainer.group_size": 16, "env.type": "countdown"}),
        ("-cd conf +site=[fb,google]", {"site.fb.domain": "facebook.com", "site.google.domain": "google.com"}),
        ("+model@models.judge=qwen3-0.6b", {"models.judge.name": "Qwen/Qwen3-0.6B"}),
        ("hydra.searchpath=[file://conf] experiment=fast", {"trainer.steps": 2}),
        # The grammar
        ("'name=hello world' \"tags={a:'{b: 10}'}\"", {"name": "hello world", "tags.a": "{b: 10}"}),
        (r"'name=job\{a\=1\,b\=2\}' 'seed=int(3.5)'", {"name": "job{a=1,b=2}", "seed": 3}),
        ("'name=${oc.env:NOT_SET,none}-${oc.select:nothing,7}'", {"name": "none-7"}),
        ("env=lean env.levels=[1,2] env.levels.1=3", {"env.levels": [1, 3]}),
        # Folders
        ("hydra.run.dir=out/a", {"output_dir": "out/a"}),
        ("-cd conf experiment=placed base=4", {"output_dir": "runs/4", "seed": 4}),
        ("'hydra.run.dir=out/${hydra.job.name}' hydra.job.name=mine", {"output_dir": "out/mine", "name": "mine"}),
        ("'hydra.run.dir=out/${hydra.job.override_dirname}' seed=1 env=math", {"output_dir": "out/env=math,seed=1"}),
        ("'hydra.run.dir=${trainer.lr}' hydra.output_subdir=null", {"output_dir": "auto", "trainer.lr": "auto"}),
        ("'name=${hydra:runtime.choices.trainer}' trainer=dapo", {"name": "dapo"}),
        # Debugging
        ("--cfg hydra --package hydra.job", {"name": "rlexp", "config_name": "config"}),
        ("--cfg job -p trainer trainer=rloo", {"advantage": "rloo"}),
        ("--cfg all seed=2 hydra.run.dir=x", {"seed": 2, "hydra.run.dir": "x"}),
        ("--cfg hydra 'hydra.run.dir=${seed}'", {"hydra.run.dir": "${seed}"}),
        ("--cfg hydra --resolve 'hydra.run.dir=a${seed}'", {"hydra.run.dir": "a0"}),
        ("hydra/sweeper=optuna --cfg hydra -p hydra.sweeper", {"n_trials": 20, "sampler.seed": 0}),
    ],
)
def test_a_command_composes_as_in_hydra(rlexp, command, expected):
    config = config_of(rlexp, command)
    assert {key: config.get(key) for key in expected} == expected


def test_a_run_knows_its_folder_before_it_starts(rlexp):
    config = config_of(rlexp, "'+log=${hydra:runtime.output_dir}/mine.txt'")
    assert re.fullmatch(r"outputs/\d{4}-\d\d-\d\d/[\d-]{8}", config["output_dir"])
    assert config["log"] == os.path.abspath(f"{config['output_dir']}/mine.txt")


@pytest.fixture
def jobs_of(rlexp, monkeypatch):
    def jobs(command):
        planned = []
        monkeypatch.setattr(driver, "_run", lambda path, sweep, *_: planned.append((path, sweep)))
        done = rlexp(*shlex.split(command))
        assert done.status == 0, done.err
        return planned[0]

    return jobs


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--multirun trainer=grpo,rloo seed=0,1", [f"trainer={t} seed={s}" for t in ("grpo", "rloo") for s in "01"]),
        ("hydra.mode=MULTIRUN seed=1,2", ["seed=1", "seed=2"]),
        ("-m hydra.mode=RUN 'seed=range(1,3)'", ["seed=1", "seed=2"]),
        ("-cd conf experiment=always", ["seed=4", "seed=5"]),
        ("-cd conf -m experiment=grid seed=7", ["trainer=grpo", "trainer=rloo"]),
        ("-cd conf -m experiment=grid trainer=dapo", ["seed=0", "seed=1", "seed=2"]),
        ("-m 'trainer=glob(r*,exclude=*_pp)'", ["trainer=reinforce", "trainer=rloo"]),
        ("-cd conf -m '+db=glob(*)'", ["+db=mysql", "+db=postgresql"]),
        ("-cd conf -m +experiment=fast,wide", ["+experiment=fast", "+experiment=wide"]),
        ("-m 'seed=sort(3,1)' '+rate=choice(0.5)' 'trainer.lr=${rate}'", ["seed=1", "seed=3"]),
        ("-cp conf -m db=mysql,postgresql", ["db=mysql", "db=postgresql"]),
    ],
)
def test_a_sweep_has_hydras_jobs(jobs_of, command, expected):
    assert [" ".join(job.varied) for job in jobs_of(command)[1].jobs] == expected


def test_a_glob_over_all_trainers_names_the_one_that_needs_more(rlexp, jobs_of):
    assert "trainer=distill needs a teacher" in rlexp("-m", "trainer=glob(*)").err
    assert len(jobs_of("-m 'trainer=glob(*)' models.teacher.name=x")[1].jobs) == len(os.listdir(ROOT / "conf/trainer"))


def test_a_sweep_takes_hydras_folders_and_launcher(jobs_of):
    subdir = r"'hydra.sweep.subdir=${hydra.job.override_dirname}/seed\=${seed}'"
    rest = "hydra.job.config.override_dirname.exclude_keys=[seed,name] 'name=${hydra:job.num}'"
    path, sweep = jobs_of(f"-m trainer=grpo,rloo seed=1 'hydra.sweep.dir=s/${{now:%f}}' {subdir} {rest}")
    assert sweep.folders(path) == [path / "trainer=grpo/seed=1", path / "trainer=rloo/seed=1"]
    assert (path.parent.name, [job.config["name"] for job in sweep.jobs]) == ("s", [0, 1])
    assert jobs_of("-cd conf -cn extends -m seed=1,2")[1].parallel == -1


# The first ones differ from Hydra, and docs/reference/configuration.md says why.
DIFFERENT = {
    "hydra.job.chdir=True": "hydra.job.chdir",
    "hydra.output_subdir=x": "hydra.output_subdir",
    "+hydra.callbacks.mine.x=1": "hydra.callbacks",
    "--experimental-rerun": "--config-path",
    "~trainer": "needs its trainer",
    "+db.password=secret-and-long-1234": "secret",
    "-m hydra/launcher=ray": "hydra/launcher",
}
WRONG = {
    "+sed=1": "Did you mean seed?",
    "+lr=1": "There is trainer.lr.",
    "+learning_rate=1": "use trainer.lr",
    "trainer.num_generations=4": "use trainer.group_size",
    "-cp conf db.usr=me": "Did you mean user?",
    "-cp conf -cn picks": "under `defaults`",
    "-m seed=0,1 --cfg job": "dry_run=true",
    "-m hydra.job.name=a,b": "cannot be swept",
    "hydra.sweeper=optuna": "hydra/sweeper=optuna",
    "hydra.verbose=3": "hydra.verbose",
    "hydra.job.env_set.MY_TOKEN=abc": "secret",
    "-m hydra/launcher=submitit_slurm hydra.launcher.setup=[hf_A123456789012345678]": "secret",
    "slurm -cd conf experiment=always": "makes one job",
    "+trainer.rl=1": "no such option",
    "base_lr=1": "no such option",
    "-cd conf experiment=slip": "Did you mean seed?",
    "-cd conf experiment=open": "name is ???",
    "-cp conf -cn asks": "You must specify 'env'",
    "-cp conf -cn bare env=countdown": "has no effect",
    "-cn nothing": "no nothing.yaml",
    "hydra.run.dri=x": "hydra.run.dri",
    "--cfg job -p trainer.lrr": "Did you mean lr?",
    "--resolve": "--cfg",
    "-m seed=interval(0,3)": "hydra/sweeper=optuna",
    "-m trainer=glob(z*)": "matches no option",
    "-m seed=0,1 hydra.sweep.subdir=same": "two jobs",
    "-m seed=0,1 hydra.sweep.subdir=../${seed}": "inside the sweep",
    "-m seed=0,1 hydra.sweeper.n_trials=3": "hydra.sweeper.n_trials",
    "-cd conf -m experiment=grid,fast": "a sweep of its own",
    "-m hydra/sweeper=optuna": "needs a space",
    "-m hydra/sweeper=optuna trainer.lr=tag(log,interval(0,1))": "no space to search",
    "-m hydra/sweeper=optuna trainer.clip_low=interval(0,2)": "trainer.clip_low=2",
    "-m hydra/sweeper=optuna seed=0,1 eval.tasks=0": "held-out reward",
    "-m hydra/sweeper=seeds seed=0,1": "chooses the seeds itself",
    "-m hydra/sweeper=seeds trainer=grpo,rloo hydra.sweeper.n_trials=3": "n_trials",
}


@pytest.mark.parametrize(("command", "message"), (DIFFERENT | WRONG).items())
def test_what_cannot_work_says_why(rlexp, command, message):
    done = rlexp(*command.split())
    assert (done.status, os.listdir()) == (2, ["conf"])
    assert message in done.err


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--info", "Installed Hydra Plugins"),
        ("--info config", "group_size: 16"),
        ("--info defaults", "trainer/rloo"),
        ("--info defaults-tree", "experiment: fast"),
        ("--info searchpath", "/conf"),
        ("--info plugins", "BashCompletion"),
        ("--hydra-help", "hydra/sweeper: "),
        ("--cfg job -p trainer.group_size", "16\n"),
    ],
)
def test_hydras_flags_show_the_composition(rlexp, flags, shown):
    done = rlexp("-cd", "conf", "experiment=fast", "trainer.group_size=16", *flags.split())
    assert done.status == 0, done.err
    assert shown in done.out


def test_bash_completes_groups_options_and_keys():
    lines = {
        "rlexp trainer=r": "trainer=rloo",
        "rlexp eval env=lean env.lev": "env.levels",
        "rlexp trainer.l": "trainer.lr=",
    }
    script = 'eval "$(rlexp -sc install=bash)"; for COMP_LINE in "$@"; do all=($COMP_LINE); '
    script += 'COMP_CWORD=$((${#all[@]} - 1)); hydra_bash_completion; echo "${COMPREPLY[@]}"; done'
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script, "bash", *lines], env=env, capture_output=True, text=True)
    for offered, wanted in zip(done.stdout.splitlines(), lines.values(), strict=True):
        assert wanted in offered, done.stderr


def test_logging_and_the_environment_reach_a_job():
    logs = "logging.getLogger('mine').debug(os.environ['WORD'])"
    write("grade.py", f"import logging, os\ndef score(response):\n    {logs}\n    return 1")
    write_rows("in.jsonl", [{"a": 1, "b": 2, "response": "3"}])
    job = [sys.executable, "-m", "rlexp", "score", "input=in.jsonl", "reward=grade.py:score", "reward.workers=0"]

    def said(*words):
        done = subprocess.run(
            [*job, "hydra.job.env_set.WORD=hello", *words], capture_output=True, text=True, check=True
        )
        return "[mine][DEBUG] - hello" in done.stdout + done.stderr

    assert said("-m", "hydra.verbose=[mine,hydra]")
    assert not said("--run", "hydra/job_logging=disabled")


def test_a_runs_config_runs_again_with_one_change(rlexp, toy):
    job = [
        *toy[:-1],
        "+size=4",
        "trainer.group_size=${size}",
        "hydra.run.dir=run",
        "tracker=none",
        "trainer.lora_rank=2",
    ]
    assert rlexp(*job).status == 0
    assert rlexp("--config-path", "run", "--config-name", "config", "hydra.run.dir=again").status == 0
    assert summary("again")["curves"] == summary()["curves"]
    before = config_of(rlexp, "-cn run/config.yaml")

    def changed(words):
        return {key: value for key, value in config_of(rlexp, f"-cp run {words}").items() if before.get(key) != value}

    assert changed("seed=1") == {"seed": 1}
    assert changed("trainer=dapo").keys() & {"trainer.clip_high", "trainer.lr", "trainer.lora_rank"} == {
        "trainer.clip_high"
    }
    assert "has size filled in" in rlexp("-cp", "run", "size=8").err
    assert rlexp(*job, "resume=run", "trainer.steps=4").status == 0


def test_a_caller_that_uses_hydra_is_left_alone():
    stored = repr(ConfigStore.instance().repo["hydra"]["sweeper"])
    with hydra.initialize_config_dir(os.path.abspath("conf/db"), version_base="1.3"):
        assert load_settings(["trainer=rloo"]).trainer.advantage == "rloo"
        assert hydra.compose("mysql").user == "omry"
    assert repr(ConfigStore.instance().repo["hydra"]["sweeper"]) == stored
