"""`rlexp new`, and the page that starts from it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, summary, write

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/start/first-environment.md").read_text(), re.DOTALL)


def follow_the_page(more):
    """In a virtual environment that sees this one's packages, so that the install changes nothing here."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    (site,) = Path("venv").glob("lib/*/site-packages")
    write(site / "outer.pth", f"import site; site.addsitedir({str(Path(pytest.__file__).parents[1])!r})")
    module, printed = Path("doubling/rlexp_doubling/__init__.py"), ""
    for language, text in BLOCKS:
        if language == "python":
            module.write_text(
                text
                if "class" in text
                else re.sub(".* in episode.response\n", lambda _, new=text: new, module.read_text())
            )
        for line in text.splitlines() if language == "sh" else ():
            words = line.partition("#")[0].split()
            words = [word for word in words if not more or not word.startswith("model=")]
            words += more.get(words[1].partition("=")[0], [])
            done = subprocess.run(
                ["venv/bin/python", "-P", "-m", *words], capture_output=True, text=True, env=os.environ
            )
            assert done.returncode == int("# fails" in line), (line, done.stdout, done.stderr)
            printed += done.stdout
    assert re.search("FAIL +trick +listing many answers", printed) and "1 passed" in printed
    return summary("doubled")


@pytest.mark.slow
def test_the_newcomers_page_works_as_written(tiny):
    """With a tiny model and one step. The next test changes nothing."""
    small = [f"model.name={tiny}", "eval.tasks=2"]
    run = follow_the_page({"rollout": small, "env": [*small, "trainer.steps=1", "tracker=none"], "eval": small[1:]})
    assert run["status"] == "done"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_newcomers_environment_is_learnt(smol):
    scores = follow_the_page({})["eval"]
    print(scores)
    assert scores["after"] > scores["before"] + 0.2


@pytest.mark.parametrize("kind", ["single_turn", "multi_turn", "tool"])
def test_the_skeleton_is_sound_as_it_comes(rlexp, kind):
    assert rlexp("new", f"a/next-{kind}", f"kind={kind}").status == 0
    name = kind.title().replace("_", "")
    done = rlexp("check", f"env=a/next-{kind}/rlexp_next_{kind}/__init__.py:Next{name}")
    assert done.status == 0, done.out


@pytest.mark.parametrize(
    ("name", "cause"),
    [("My Env", "cannot name"), ("null", "cannot name"), ("gsm8k", "already comes from rlexp"), ("mine", "exists")],
)
def test_a_bad_name_writes_nothing(rlexp, name, cause):
    kept = write("mine/notes.txt", "mine")
    done = rlexp("new", name)
    assert done.status == 2 and cause in done.err and sorted(Path().rglob("*")) == [kept.parent, kept]


def test_a_package_that_is_not_installed_yet_says_how(rlexp):
    assert rlexp("new", "lamp").status == 0
    assert "pip install --editable ./lamp" in rlexp("check", "env=lamp").err
