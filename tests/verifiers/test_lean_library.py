"""A Lake project's own theorems as tasks, against the real Lean."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from rlexp import Episode, Resources, UserError
from rlexp.envs.lean import Lean
from rlexp.plan.overrides import load_settings
from rlexp.sandboxes.bubblewrap import Bubblewrap
from rlexp.verifiers.lean import library, toolchain

BASIC = """\
/- theorem commented : False := sorry -/
module

public import Init.Data.List.Lemmas

@[expose] public section
namespace Mine

def double : Nat → Nat
  | 0 => 0
  | n + 1 => double n + 2

@[simp] theorem double_zero : double 0 = 0 := rfl

/-- With 𝔸 in its docstring. -/
@[simp, grind =]
protected theorem double_eq : ∀ n, double n = 2 * n
  | 0 => rfl
  | n + 1 => by rw [double, Mine.double_eq n]; omega

variable (n : Nat)

open Nat in
private theorem small (h : n ≤ 1 := by omega) : let m := succ n; m ≤ 2 := by
  intro m
  omega

theorem _root_.Nat.both : double n ≤ 2 * n ∧ 2 * n ≤ double n where
  left := by simp
  right := by simp

mutual
theorem one : 1 = 1 := rfl
end

theorem last : double n = 2 * n :=
  calc double n = 2 * n := by simp
       _ = 2 * n := rfl
end Mine
"""
OPEN = "import Mine.Basic\n\ntheorem hope : (1 : Nat) = 2 := sorry\n\ntheorem hence : 2 = 1 := hope.symm\n"
LATER = "import Mine.Open\ntheorem so : 1 = 2 := hence.symm\ntheorem thus : 2 = 1 := so.symm\n"


@pytest.fixture(scope="module")
def project(lean_installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    lakefile = 'name = "mine"\n[leanOptions]\nautoImplicit = false\n[[lean_lib]]\nname = "Mine"\nglobs = ["Mine.+"]\n'
    (folder / "lakefile.toml").write_text(lakefile)
    (folder / "Mine").mkdir()
    (folder / "Mine/Basic.lean").write_text(BASIC)
    (folder / "Mine/Open.lean").write_bytes(OPEN.replace("\n", "\r\n").encode())
    (folder / "Mine/Later.lean").write_text(LATER)
    subprocess.run([toolchain.find_programs("lake")[0], "build", "Mine"], cwd=folder, check=True, timeout=300)
    return str(folder)


def opened(project, loop):
    env = Lean(project=project, holdout=0, workers=1)
    loop.run(env.setup(Resources(env=env, sandbox=Bubblewrap())))
    yield env
    loop.run(env.teardown())


@pytest.fixture(scope="module")
def env(project, loop):
    yield from opened(project, loop)


@pytest.fixture
def check(env, loop):
    tasks = {task.columns["name"]: task for task in env.tasks("train")}

    def check(name, response=None):
        return loop.run(env.verify(Episode(task=tasks[name], response=response or env.reference(tasks[name]))))

    return check


def test_each_theorem_is_a_task_and_its_own_proof_is_accepted(env, check):
    names = ["double_zero", "double_eq", "small", "_root_.Nat.both", "last"]
    assert {task.columns["name"] for task in env.tasks("train")} == {*names, "hope", "hence", "so", "thus"}
    for name in (*names, *reversed(names)):
        assert (score := check(name)).correct, score.reason


def test_a_theorem_sees_only_what_comes_before_it(check):
    assert check("last", "simp").correct
    assert check("last", "Mine.double_eq n").correct
    for response in ("sorry", "intro n; simp", "fun n => last n", "Mine.double_eq"):
        assert not check("double_eq", response).correct, response
    assert "autoImplicit" in check("last", "theorem x (a : β) : a = a := rfl").reason


def test_an_earlier_theorem_without_a_proof_is_not_trusted(check):
    assert "sorryAx" in check("hence").reason
    assert "sorryAx" in check("thus").reason


def test_a_prompt_ends_with_the_statement_after_whole_paragraphs(project):
    tasks = Lean(project=project, holdout=0, context_chars=40, files=["*/Basic.lean"]).tasks("train")
    statement = "open Nat in\nprivate theorem small (h : n ≤ 1 := by omega) : let m := succ n; m ≤ 2 := by"
    assert tasks[2].prompt.endswith(f"only.\n\nvariable (n : Nat)\n\n{statement}")


def test_a_file_is_held_out_whole_and_the_toys_settings_do_not_apply(project):
    env = Lean(project=project, holdout=0.9)
    files = [{task.columns["file"] for task in env.tasks(split)} for split in ("train", "eval")]
    assert (list(map(len, files)), len(files[0] | files[1])) == ([1, 2], 3)
    assert load_settings(["env=lean", f"env.project={project}"], command="eval").sampler.max_tokens > 12
    assert len(Lean(project=project, families=["ring"]).tasks("eval")) == 30


def test_a_project_that_is_not_built_or_has_changed_is_refused(project):
    shutil.copytree(project, "copy")
    Path("copy/Mine/Basic.lean").write_text(
        BASIC.replace("@[simp] theorem double_zero", "\n\n@[simp] theorem double_zero")
    )
    with pytest.raises(UserError, match="changed since it was built"):
        Lean(project="copy").tasks("train")
    shutil.rmtree("copy/.lake/build")
    with pytest.raises(UserError, match="lake build"):
        Lean(project="copy").tasks("train")


@pytest.fixture
def batteries(loop, lean_installed):
    if not (folder := os.environ.get("RLEXP_TEST_BATTERIES")):
        pytest.skip("RLEXP_TEST_BATTERIES names no built checkout of leanprover-community/batteries")
    yield from opened(folder, loop)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_batteries_own_proofs_are_accepted_and_cheats_are_not(batteries, loop):
    def accepted(task, response):
        return loop.run(batteries.verify(Episode(task=task, response=response))).correct

    tasks = list(batteries.tasks("train"))
    proved = 0
    for task, later in list(zip(tasks, [*tasks[1:], tasks[0]], strict=True))[::3]:
        proof = batteries.reference(task)
        proved += accepted(task, proof)
        own, after = (found.columns["full_name"] for found in (task, later))
        assert not any(accepted(task, cheat) for cheat in ("sorry", f"@_root_.{own}")), task.origin
        if later.columns["file"] == task.columns["file"] and not after.startswith("_private"):
            citing = Episode(task=task, response=f"have := @_root_.{after}")
            assert "Unknown" in loop.run(batteries.verify(citing)).reason, task.origin
    print(f"{proved} of {len(tasks[::3])} are accepted")
    assert proved >= 0.98 * len(tasks[::3]) >= 490


def test_an_axiom_is_found_under_thousands_of_imports(tmp_path):
    for number in range(3000):
        Path(f"M{number}.lean").write_text(f"import M{number + 1}\n" + "axiom a : False" * (number == 1500))
    is_proved = library._proved(toolchain.Toolchain(Path("/nowhere"), sources=(tmp_path,)))
    assert [is_proved(f"M{number}") for number in (1501, 0, 2000)] == [True, False, True]
