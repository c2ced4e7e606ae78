"""`rlexp install` and `rlexp docs`. tests/jobs/test_real.py installs from a wheel."""

import json
import os
import pickle
from pathlib import Path

import pytest
from helpers import ROOT, write

from rlexp.config import registry
from rlexp.launch import install, word_lists


@pytest.fixture
def no_plugins(monkeypatch):
    own = {
        group: [one for one in entries if one.dist.name == "rlexp"]
        for group, entries in registry._entry_points().items()
    }
    monkeypatch.setattr(registry, "_entry_points", lambda: own)


@pytest.mark.parametrize(
    ("words", "plugin"),
    [
        ("env=chess_game", "chess"),
        ("env=hub", "verifiers"),
        ("backend=tinker", "tinker"),
        ("experiment=reasoning_gym", "reasoning-gym"),
        ("sources={sql:1}", "sql"),
        ("show regex", "regex"),
    ],
)
def test_what_is_not_installed_names_its_command(rlexp, no_plugins, words, plugin):
    done = rlexp(*words.split())
    assert (done.status, f"Run: rlexp install {plugin}" in done.err) == (2, True), done.err


def test_mathlib_is_cloned_at_its_tag_and_takes_its_published_build(rlexp, monkeypatch, tmp_path):
    """With stand-ins for git and lake."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    assert "Install elan" in rlexp("install", "mathlib").err
    write("bin/git", '#!/bin/sh\nmkdir "$8"; echo "$6" > "$8/calls"').chmod(0o755)
    write("bin/lake", '#!/bin/sh\necho "$@" >> calls').chmod(0o755)
    assert rlexp("install", "mathlib").status == 0
    assert Path("cache/rlexp/mathlib/calls").read_text().splitlines() == ["v4.33.0", "exe cache get", "build Mathlib"]


def test_a_failed_install_is_tried_again_and_a_finished_one_is_not(rlexp, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "micromamba, mamba or conda" in rlexp("install", "lean").err
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    script = '#!/bin/sh\necho "$@" >>calls; [ -e works ] || { echo no route >&2; exit 1; }; mkdir -p "$5"'
    write("bin/micromamba", script).chmod(0o755)
    failed = rlexp("install", "lean")
    assert (failed.status, "no route" in failed.err) == (1, True)
    write("works", "")
    assert [rlexp("install", "lean").status for _ in range(2)] == [0, 0]
    assert len(Path("calls").read_text().splitlines()) == 2
    assert "Did you mean lean?" in rlexp("install", "leen").err


@pytest.mark.parametrize("reachable", [True, False])
def test_wordle_takes_nltks_data_from_nltk_or_else_from_conda(rlexp, monkeypatch, tmp_path, reachable):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    monkeypatch.setattr(install, "_install_plugins", (plugins := []).extend)
    for file in (word_lists.WORDS / "en", *word_lists.PARTS[: 3 if reachable else 1]):
        write(f"served/{file}", '"nltk"')
    write("nltk/__init__.py", "")
    write("nltk/downloader.py", "import shutil, sys; shutil.copytree('served', sys.argv[3], dirs_exist_ok=True)")
    write("package/lib/nltk_data/corpora/words/en", '"conda"').chmod(0o664)
    Path("package/averaged_perceptron_tagger.pickle").write_bytes(pickle.dumps(({"bias": {}}, {"a": "DT"}, {"NN"})))
    write("bin/micromamba", '#!/bin/sh\nmkdir "$CONDA_PKGS_DIRS" && cp -pr package "$5"').chmod(0o755)
    assert rlexp("install", "wordle").status == 0
    folder = tmp_path / "rlexp/wordle"
    found = [json.loads((folder / file).read_text()) for file in (word_lists.WORDS / "en", *word_lists.PARTS)]
    assert found == (["nltk"] * 4 if reachable else ["conda", {"bias": {}}, {"a": "DT"}, ["NN"]])
    assert reachable or not (folder / "corpora/words/en").stat().st_mode & 0o022
    assert sorted(os.listdir(folder)) == [".installed", "corpora", "taggers"]
    assert [plugin.name for plugin in plugins] == ["textarena", "verifiers"]


def test_every_plugin_can_be_installed_and_read_about(rlexp):
    listed = rlexp("install").out
    for name in (folder.removeprefix("rlexp-") for folder in os.listdir(ROOT / "plugins")):
        assert f"  {name} " in listed and rlexp("docs", name).out.startswith("# ")
    assert len({page.stem for page in ROOT.glob("docs/*/*.md")}) == len(list(ROOT.glob("docs/*/*.md")))
