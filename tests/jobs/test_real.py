"""The shipped commands, as installed and with the real model."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import ROOT, data, lines, summary

pytestmark = pytest.mark.outside


def lift():
    result = json.loads(Path("run/summary.json").read_text())["eval"]
    return result["before"], result["after"]


@pytest.mark.parametrize("through", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains_from_another_folder(toy, tmp_path, through):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    source = f"git+file://{ROOT}"
    if through == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT], check=True)
        (source,) = Path("dist").glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", source], check=True)
    # With -S the checkout's own editable install is out of sight, and only its dependencies are lent.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    command = [sys.executable, "-S", "site/bin/rlexp"]
    shown = subprocess.run([*command, "show", "experiment=lean_long"], env=env, capture_output=True, text=True)
    assert str(tmp_path / "site/rlexp/conf/experiment") in shown.stdout
    assert Path("site/rlexp/verifiers/lean/Worker.lean").is_file()
    shipped = subprocess.run([*command, "docs", "sweeps", "regex"], env=env, capture_output=True, text=True)
    assert (
        shipped.stdout.startswith("# Sweeps") and Path("site/rlexp/shipped/plugins/rlexp-regex/pyproject.toml").exists()
    )
    subprocess.run([*command, *toy], env=env, check=True)
    assert Path("run/model/model.safetensors").is_file()


@pytest.mark.slow
def test_the_default_job_starts_to_learn(smol, rlexp):
    assert rlexp("trainer.steps=12", "trainer.schedule=constant", "eval.tasks=100", "output_dir=run").status == 0
    before, after = lift()
    assert after > before + 0.2


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_default_job_learns(smol, rlexp):
    assert rlexp("output_dir=run").status == 0
    before, after = lift()
    assert after >= max(0.7, before + 0.4)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("recipe", ["trail", "openai_agent"])
def test_the_multi_turn_recipes_learn(smol, rlexp, recipe):
    assert rlexp(f"experiment={recipe}", "eval.every=0", "output_dir=run").status == 0
    before, after = lift()
    assert after >= before + 0.4


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("method", ["loop_agent", "memory_agent", "expert_router"])
def test_the_methods_learn(smol, bubblewrap, rlexp, method):
    assert rlexp(f"experiment={method}_cpu", "eval.every=0", "output_dir=run").status == 0
    before, after = lift()
    assert after >= before + 0.2


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_router_that_weights_cost_learns_the_cheap_expert(smol, rlexp):
    job = ["experiment=expert_router_cpu", "reward.weights={accuracy:0,cost:1}", "eval.tasks=0", "output_dir=run"]
    assert rlexp(*job).status == 0
    first, *_, last = lines("run/metrics.jsonl")
    assert last["ledger/uses/Alice"] >= first["ledger/uses/Alice"] + 0.3


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_lean_job_learns(smol, lean_installed, rlexp):
    assert rlexp("env=lean", "reward=verifier", "trainer=grpo", "output_dir=run").status == 0
    before, after = lift()
    assert after >= before + 0.25


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_requests_are_routed_with_no_setting(smol, rlexp):
    folder = data("clinc150")
    job = ["env=dataset", f"env.path={folder}", "env.columns.prompt=text", "env.columns.answer=domain"]
    assert rlexp(*job, f"env.prompt_file={folder}/route.txt", "eval.temperature=0", "output_dir=run").status == 0
    assert lift()[1] >= max(0.7, summary()["warm_start"]["after"] + 0.1)
