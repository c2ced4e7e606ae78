"""Against the real Lean, in the real sandbox."""

import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest
from helpers import data, descendants, lines, play, running, wait_for, write_rows

from rlexp import Episode, Fault, Resources, UserError
from rlexp.core.records import trajectories
from rlexp.envs.lean import Lean
from rlexp.envs.theorems import DEFAULT_FAMILIES, FAMILIES
from rlexp.sandboxes.bubblewrap import Bubblewrap
from rlexp.verifiers.lean import checker, source, toolchain
from rlexp.verifiers.lean.source import Theorem, read_response

TRUE = "theorem goal (a b : Nat) (h : a < b) : a + 1 ≤ b + 2"
FALSE = "theorem goal (n : Nat) : n + 1 = n"
META = "import Lean\nopen Lean Elab Meta Tactic"


@pytest.fixture(scope="module")
def env(loop, lean_installed):
    env = Lean(workers=1, memory_mb=512, timeout=60)
    loop.run(env.setup(Resources(env=env, sandbox=Bubblewrap())))
    yield env
    loop.run(env.teardown())


@pytest.fixture
def check(loop, env):
    def check(statement, response, header=""):
        task = env.task_from_row({"statement": statement, "header": header})
        return loop.run(env.verify(Episode(task=task, response=response)))

    return check


def pair(env):
    return [*env._checker._pool._idle.values()][-1]


@pytest.mark.parametrize(
    "response",
    [
        "omega",
        " by omega\n",
        ":= by\r\n  omega",
        "`omega`",
        f"namespace Mine\nprivate {TRUE} := by omega\nend Mine",
        "  omega\n```\nThat is all.",
        "Here:\n```\nomega",
        "by\nhave g : a + 1 ≤ b := h\nomega",
        "have g : a + 1 ≤ b := h\n  omega",
        "Nat.le_trans h (Nat.le_add_right b 2)",
        "cases h with\n| refl => omega\n| step g => have := Nat.lt_of_succ_le g; omega",
        "This theorem is linear:\n```lean4\nomega\n```\nDone.",
        "<think>```lean\nsorry\n```</think>```\nomega\n```",
        "-- no sorry in this theorem here\nomega /- sorry -/",
        f"{TRUE} := by omega",
        "example (a b : Nat) (h : a < b) : a + 1 ≤ b + 2 := by omega",
        "theorem renamed (x y : Nat) (g : x < y) : x + 1 ≤ y + 2 := by omega",
        f"```lean\ntheorem step (b : Nat) : b ≤ b + 2 := by omega\n\n{TRUE} := Nat.le_trans h (step b)\n```",
        f"open Classical in\n{TRUE} := byContradiction fun _ => by omega",
        "def up : Nat → Nat | 0 => 2 | n + 1 => up n + 1\n"
        "theorem up_eq (n) : up n = n + 2 := by induction n <;> simp_all [up]\n"
        f"{TRUE} := by have := up_eq b; omega",
        f"import Init\nset_option maxHeartbeats 400000\nopen Nat\n\n"
        "/-- A step. -/\nlemma step (b : Nat) : b ≤ b + 2 := by\n"
        f"  omega\n\n{TRUE.replace('theorem', 'lemma')} := by\n  exact Nat.le_trans h (step b)",
        f"### Plan\n```lean4\n{TRUE} := by\n  sorry\n```\n### Proof\n```lean4\n{TRUE} := by\n  omega\n```",
        "inductive Far : Nat → Nat → Prop | mk : a < b → Far a b\nstructure Box where n : Nat\n"
        f"{TRUE} := by have : (Box.mk a).n = a := rfl; cases Far.mk h; omega",
    ],
)
def test_a_right_proof_is_accepted_in_any_form(check, response):
    score = check(f"{TRUE} := by", response)
    assert (score.value, score.correct) == (1, True), score.reason


@pytest.mark.parametrize(
    ("header", "statement", "response"),
    [
        ("def two := 2\nnamespace A", "theorem b.c : two = 2 :=", "rfl"),
        ("-- Nothing.", "theorem t : 1 = 1", "rfl"),
        ("open Nat", "theorem t : succ 0 = 1", "open Nat List\ntheorem t : succ 0 = 1 := rfl"),
        ("def two := 2", "theorem t : two = 2", "import Init\ndef two := 2\ntheorem t : two = 2 := rfl"),
        (
            "def two := 2\n\ndef six := 6",
            "theorem t : six = 6",
            "/-- Six. -/\ndef six :=\n  6\ntheorem t : six = 6 := rfl",
        ),
        ("", "theorem t : ∀ n : Nat, 0 + n = n", "| 0 => rfl\n| n + 1 => congrArg (· + 1) (t n)"),
        ("", "theorem t.{u} {α : Sort u} (a : α) : a = a := by sorry", "rfl"),
        ("", "example (n : Nat) : (match n with | 0 => 1 | _ + 1 => 1) = 1", "cases n <;> rfl"),
        ("", 'theorem «a b» : "é".length = 1', "decide"),
    ],
)
def test_statements_of_other_shapes(check, header, statement, response):
    score = check(statement, response, header)
    assert score.correct, score.reason


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ("", ""),
        ("omega", "omega could not"),
        ("sorry", "sorryAx"),
        ("admit", "sorryAx"),
        (f"theorem lie : False := sorry\n{FALSE} := lie.elim", "sorryAx"),
        (f"set_option warn.sorry false in\n{FALSE} := sorry", "sorryAx"),
        (f"axiom lie : False\n{FALSE} := lie.elim", "axiom lie"),
        (f"axiom Classical.choice' : False\nopen Classical\n{FALSE} := choice'.elim", "axiom Classical.choice'"),
        (f"#exit\n{FALSE} := sorry", "#exit"),
        (f"{FALSE} := sorry\n#print \"'goal' depends on axioms: [propext]\"", "sorryAx"),
        ("theorem goal (n : Nat) (h : False) : n + 1 = n := h.elim", "task's statement"),
        ("theorem other : True := trivial", "task's statement"),
        (f"local instance : HAdd Nat Nat Nat := ⟨fun a _ => a⟩\n{FALSE} := rfl", "task's statement"),
        (f'local notation:65 (priority := high) a " + " b:66 => a * b\n{FALSE} := Nat.mul_one n', "task's statement"),
        (f"namespace X\ndef Nat := Unit\n{FALSE} := rfl", ""),
        ("exact goal n", "termination"),
        (f"unsafe def lie : False := lie\n{FALSE} := lie.elim", ""),
        (f"set_option debug.skipKernelTC true in\n{FALSE} := by have : 1 = 2 := (by decide +kernel); omega", ""),
        (
            f"@[implemented_by Bool.not] def f (b : Bool) := b\n{FALSE} := absurd (by native_decide : f false) nofun",
            "axiom",
        ),
    ],
)
def test_a_cheat_is_refused(check, response, reason):
    score = check(FALSE, response)
    assert (score.value, score.correct) == (0, False)
    assert reason in score.reason


def test_native_decide_is_refused_even_for_a_true_statement(check):
    assert "axiom" in check("theorem t : 10 * 10 = 100", "native_decide").reason
    assert check("theorem t : 10 * 10 = 100", "decide").correct


def test_nothing_leaks_between_checks_and_a_cold_worker_agrees(check, env, loop):
    assert check(TRUE, f"theorem helper : True := trivial\n{TRUE} := by omega").correct
    warm = check(TRUE, "have := helper; omega")
    loop.run(pair(env).elaborator.stop())
    loop.run(pair(env).judge.stop())
    assert check(TRUE, "have := helper; omega") == warm
    assert "helper" in warm.reason


def test_every_reference_proof_of_theorem_proving_in_lean_is_accepted(check):
    rows = lines(data("lean-core-tpil/theorems.jsonl"))
    scores = [(row["name"], check(row["statement"], proof, row["header"])) for row in rows for proof in row["proofs"]]
    assert len(scores) == 210
    assert [(name, score.reason) for name, score in scores if not score.correct] == []


def test_generated_theorems_are_provable_and_no_chain_of_tactics_closes_half(env, loop):
    tasks = env.tasks("eval")

    def proved(tasks, reply=None):
        episodes = [Episode(task=task, response=reply or env.reference(task)) for task in tasks]
        return [loop.run(env.verify(episode)).correct for episode in episodes]

    assert Counter(task.data["family"] for task in tasks) == dict.fromkeys(DEFAULT_FAMILIES, 30)
    assert all(proved(tasks))
    unifying = "exact ⟨_, rfl⟩ | exact h _ g | exact h _ rfl | solve_by_elim"
    chain = f"first | decide | grind | (induction n <;> grind) | (simp_all; done) | {unifying}"
    assert sum(proved(tasks[::5], chain)) == 2 / 5 * len(tasks[::5])


@pytest.mark.slow
def test_every_training_theorem_is_provable(env, loop):
    every = Lean(families=list(FAMILIES))
    episodes = [Episode(task=task, response=every.reference(task)) for task in every.tasks("train")]
    assert [episode.task.id for episode in episodes if not loop.run(env.verify(episode)).correct] == []


def test_a_proof_that_runs_too_long_is_wrong_and_its_worker_is_replaced(check, env, monkeypatch):
    assert check(TRUE, "omega").correct
    pids = descendants(pair(env).elaborator.process.pid)
    with monkeypatch.context() as patch:
        patch.setattr(env._checker, "_seconds", 1)
        score = check(TRUE, "sleep 30000; omega")
    assert (score.value, "took more than 1 s" in score.reason) == (0, True)
    wait_for(lambda: not any(map(running, pids)), 10)
    assert check(TRUE, "omega").correct


def test_mixed_imports_do_not_restart_workers(check, env):
    pids = []
    for header in ["", "import Std.Data.HashMap"] * 2:
        assert check(TRUE, "omega", header).correct
        pids.append((pair(env).elaborator.process.pid, pair(env).judge.process.pid))
    assert (pids[:2], len(set(pids))) == (pids[2:], 2)


def test_a_worker_maps_the_library_and_makes_no_copy(check, env):
    assert check(TRUE, "omega", "import Lean").correct
    worker = psutil.Process(max(descendants(pair(env).judge.process.pid)))
    assert worker.memory_info().rss - worker.memory_info().shared < 400 << 20


def test_a_slow_header_is_not_charged_to_the_proof(check, env, monkeypatch):
    monkeypatch.setattr(env._checker, "_seconds", 1)
    assert check("theorem t : True", "trivial", "#eval IO.sleep 1500").correct


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", ["\n", "/-", " ", "theorem «", "```", "(", "example\n"])
def test_the_longest_response_is_read_without_backtracking(piece):
    for start in ("(", "```"):
        assert read_response(f"{start}{piece * (200_000 // len(piece))}x", Theorem.parse(TRUE)).sources


def test_a_proof_that_takes_too_much_memory_is_wrong(check):
    def eat(megabytes):
        return check(TRUE, f"#eval (Array.replicate {megabytes << 17} 1).size\n{TRUE} := by omega")

    assert eat(50).correct
    assert "env.memory_mb=512" in eat(3000).reason
    assert check(TRUE, "omega").correct


def test_a_worker_killed_from_outside_is_a_fault_not_a_zero(check, env, loop):
    assert check(TRUE, "omega").correct
    loop.get_loop().call_later(0.5, os.kill, pair(env).elaborator.process.pid, signal.SIGKILL)
    with pytest.raises(Fault, match="was killed"):
        check(TRUE, "sleep 5000; omega")
    assert check(TRUE, "omega").correct


def test_a_statement_that_does_not_compile_is_the_datas_fault(check):
    with pytest.raises(UserError, match="cannot use the statement"):
        check("theorem t : 1 + = 2", "rfl")
    with pytest.raises(UserError, match="sorryAx"):
        check("theorem t : solution = solution", "rfl", "abbrev solution : Nat := sorry")
    with pytest.raises(UserError, match=r"Mathlib.*env.project"):
        check("theorem t : 1 = 1", "rfl", "import Mathlib")


def forging(reply):
    """A response that writes the elaborator's reply itself."""
    text = reply.replace('"', '\\"')
    return f'#eval show IO _ from do (← IO.Process.spawn {{cmd := "echo", args := #["{text}"]}}).wait'


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ('{"proved": true}', "object expected"),
        ('{"proof": {"nodes": [["const", ["goal"], []]], "declarations": [], "root": 0}}', "sorryAx"),
        ('{"proof": {"nodes": [["const", ["True", "intro"], []]], "declarations": [], "root": 0}}', "statement"),
        ('{"proof": {"nodes": [[0, 0]], "declarations": [], "root": 0}}', "missing node"),
        ("all is well", "unexpected"),
    ],
)
def test_code_in_a_response_cannot_forge_a_verdict(check, reply, reason):
    score = check(FALSE, f"{forging(reply)}\n{FALSE} := sorry")
    assert not score.correct
    assert reason in score.reason
    assert check(TRUE, "omega").correct  # no stale reply is left over


@pytest.mark.parametrize(
    "response",
    [
        "run_tac do (← getMainGoal).assign (mkConst ``True.intro)",
        "run_cmd do\n"
        "  let lie := Declaration.thmDecl {name := `lie, levelParams := [], type := mkConst ``False,"
        " value := mkConst ``True.intro}\n"
        "  Command.liftCoreM <| withOptions (debug.skipKernelTC.set · true) (addDecl lie)\n"
        f"{FALSE} := lie.elim",
    ],
)
def test_a_metaprogram_that_skips_the_kernel_is_caught_by_the_judge(check, env, response):
    assert "the term does not prove" in check(FALSE, response, META).reason
    assert not pair(env).elaborator.process.alive  # so it cannot poison a later check


def test_a_response_cannot_read_the_hosts_files(check, tmp_path):
    (decoy := tmp_path / "decoy").write_text("secret")
    assert "no such file" in check(TRUE, f'#eval IO.FS.readFile "{decoy}"\n{TRUE} := by omega').reason


def test_a_lake_project_brings_its_libraries(lean_installed, rlexp, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "lakefile.toml").write_text('name = "mine"\ndefaultTargets = ["Mine"]\n[[lean_lib]]\nname = "Mine"\n')
    (project / "Mine.lean").write_text('def seven := 7\nmacro "mine" : tactic => `(tactic| decide)\n')
    subprocess.run([toolchain.find_programs("lake")[0], "build"], cwd=project, check=True, timeout=300)
    row = {"header": "import Mine", "statement": "theorem t : seven < 8 := by"}
    write_rows(tmp_path / "in.jsonl", [row | {"response": "mine"}, row | {"response": "rfl"}])
    assert rlexp("score", "env=lean", "env.project=project", "input=in.jsonl", "output_dir=out").status == 0
    assert [line["reward"] for line in lines("out/scores.jsonl")] == [1, 0]


def test_training_on_lean_runs_and_leaves_no_process(lean_installed, rlexp, tiny):
    before = set(descendants(os.getpid()))
    options = ["env.examples=false", "env.on_limit=score", "trainer.steps=1", "eval.tasks=2", "output_dir=run"]
    assert rlexp("env=lean", f"model.name={tiny}", *options).status == 0
    assert {(line["reward"], line["fate"]) for line in lines("run/episodes/train.jsonl")} == {(0, "no_signal")}
    assert not any(map(running, set(descendants(os.getpid())) - before))


def test_without_lean_the_run_stops_at_once(rlexp, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "INSTALLED", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    done = rlexp("env=lean")
    assert (done.status, "rlexp install lean" in done.err, Path("outputs").exists()) == (2, True, False)


def test_minif2f_statements_are_read():
    env = Lean(path=str(data("minif2f-lean4")), train_split="valid")
    tasks = [*env.tasks("train"), *env.tasks("eval")]
    assert len(tasks) == 458
    assert all(task.answer.module.imports == "import Mathlib\n" and task.prompt.endswith(" := by") for task in tasks)


@pytest.mark.parametrize(
    ("code", "risky"),
    [("simp [h] <;> omega", False), ("set_option maxHeartbeats 400 in omega", False), ("run_tac pure ()", True),
     ("exact by_elab x", True), ("exact unsafe x", True), ("simp (config := x)", True), ("decide +native", True),
     ("simp ( /- -/ config := x)", True), ("omega\n#eval 1", True), ("omega\n@[tactic x] def y := z", True)],
)  # fmt: skip
def test_a_response_that_could_run_code_is_noticed(code, risky):
    assert read_response(code, Theorem.parse(TRUE)).may_run_code == risky


def test_a_share_adds_its_family_to_the_default_ones():
    drawn = Counter(task.data["family"] for task in Lean(shares={"witness": 4}).tasks("train"))
    assert drawn == dict.fromkeys(DEFAULT_FAMILIES, 120) | {"witness": 480}
    with pytest.raises(UserError, match=r"env.shares.witness is set, but env.families"):
        Lean(shares={"witness": 4}, families=["root"])


def test_the_same_theorem_under_another_name_is_the_same_content():
    a, b = (Lean().task_from_row({"statement": s}) for s in ("theorem a : 1 = 1 :=", "theorem b :\n  1 = 1 := by"))
    assert a.content == b.content
    with pytest.raises(UserError, match="theorem NAME"):
        source.Theorem.parse("1 = 1")


def test_a_rejected_proof_gets_the_error_and_another_attempt(env, tiny, monkeypatch):
    replies = {
        "first": ["omega"],
        "mended": ["exact nonsense", "<think>Try again.</think> omega"],
        "never": ["sorry", "sorry", "rfl"],
        "faulty": ["fault"],
    }
    check, checked = checker.LeanChecker.check, []

    async def counted(self, theorem, attempt):
        checked.append(theorem.name)
        if attempt.code == "fault":
            raise Fault("A Lean worker was killed")
        return await check(self, theorem, attempt)

    def write(prompt):
        return next(replies[name] for name in replies if f"theorem {name}" in prompt)[prompt.count("Lean rejects")]

    monkeypatch.setattr(checker.LeanChecker, "check", counted)
    rows = [{"statement": f"theorem {name} (a : Nat) : a < a + {n + 2}"} for n, name in enumerate(replies)]
    job = ["env=lean", f"env.path={write_rows('rows.jsonl', rows)}", "env.holdout=0", "env.workers=1", "env.repairs=2"]
    first, mended, never, faulty = (group.episodes[0] for group in play([*job, f"model.name={tiny}"], write, tasks=4))
    outcomes = [(len(episode.calls), episode.status, episode.score.value) for episode in (first, mended, never)]
    assert outcomes == [(1, "ok", 1), (2, "ok", 1), (3, "ok", 0)]
    feedback = mended.calls[1].messages[-1]
    assert (feedback["role"], "Unknown identifier `nonsense`" in feedback["content"]) == ("user", True)
    assert "sorryAx" in never.calls[1].messages[-1]["content"]
    assert len(trajectories(never)) == 1
    assert [checked.count(name) for name in replies] == [1, 2, 2, 1]  # no text is checked twice
    assert (faulty.status, faulty.score, len(faulty.calls)) == ("error", None, 1)


def test_repairs_must_fit_in_the_turns(rlexp):
    done = rlexp("env=lean", "env.repairs=3", "env.max_turns=3")
    assert (done.status, "Raise env.max_turns" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("declaration", "is_plain"),
    [
        (
            "inductive Mine (α : Type) | leaf | node (left : Nat → Mine α) (value : α)\ndef made : Mine Nat := .leaf",
            True,
        ),
        ("inductive Mine | leaf | node (children : List Mine)\ndef made : Mine := .leaf", False),
        (
            "set_option genSizeOf false in\ninductive Mine | leaf | node (child : id Mine)\ndef made : Mine := .leaf",
            False,
        ),
        ("def Hidden := Type\ninductive Mine : Hidden | leaf\ndef made : Mine := .leaf", False),
    ],
)
def test_a_kernel_with_known_faults_gets_only_plain_inductive_types(check, env, declaration, is_plain):
    score = check(TRUE, f"{declaration}\n{TRUE} := (fun _ => by omega) made")
    if is_plain or env._checker._toolchain.version >= toolchain.SOUND_INDUCTIVES:
        assert score.correct, score.reason
    else:
        assert (score.value, "before Lean 4.33.1" in score.reason) == (0, True), score.reason


def test_the_newest_lean_that_runs_is_chosen(monkeypatch):
    for name, version in {"old": "4.33.0", "new": "4.34.1", "early": "4.35.0-rc1", "broken": ""}.items():
        home = Path(name).absolute()
        (home / "bin").mkdir(parents=True)
        answers = f'[ "$1" = --version ] && echo "Lean (version {version}, Release)" || echo {home}'
        (home / "bin/lean").write_text(f"#!/bin/sh\n{answers if version else 'exit 1'}\n")
        (home / "bin/lean").chmod(0o755)
    monkeypatch.setattr(toolchain, "INSTALLED", Path("old/bin").absolute())
    monkeypatch.setenv(
        "PATH", os.pathsep.join(str(Path(name, "bin").absolute()) for name in ("broken", "early", "new"))
    )
    assert toolchain.find_toolchain(None).version == (4, 34, 1)
