"""Wordle, on a word list of our own in the place where `rlexp install wordle` puts NLTK's."""

import os
from pathlib import Path

import pytest
from helpers import play, write
from rlexp_textarena import TextArena

import rlexp
from rlexp.launch.word_lists import PARTS, WORDS, fill
from rlexp.runtime import programs

SECRETS = ["apple", "brick", "cloud"]


def word_lists(folder, words=SECRETS):
    for name in ("en", "en-basic"):
        write(f"{folder}/{WORDS}/{name}", "\n".join(words))
    for file, text in zip(PARTS, ["{}", "{}", '["NN"]'], strict=True):
        write(f"{folder}/{file}", text)


def test_the_data_is_private_under_any_umask(monkeypatch):
    def download(command, seconds):
        assert not Path("data").stat().st_mode & 0o022  # or NLTK installs nothing
        word_lists("data")

    monkeypatch.setattr(programs, "run", download)
    before = os.umask(0o002)
    try:
        fill(Path("data"), lambda *_: pytest.fail("It fell back on conda."))
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o022 for path in Path("data").rglob("*"))


def test_a_download_that_was_stopped_is_not_taken_for_whole(monkeypatch):
    def download(command, seconds):
        word_lists("data")
        raise programs.ProgramFailed("It took too long.")

    monkeypatch.setattr(programs, "run", download)
    with pytest.raises(rlexp.Fault, match="conda-forge"):
        fill(Path("data"), lambda *_: None)


def test_wordle_names_its_install_and_then_plays(tiny, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "NLTK_DATA"):
        monkeypatch.setenv(name, str(tmp_path))
    env = TextArena(game="Wordle-v0")
    with pytest.raises(rlexp.UserError, match="rlexp install wordle"):
        env.tasks("train")
    env._link.close()
    word_lists("rlexp/wordle")

    def guess(prompt):
        return f"[{SECRETS[prompt.count('You submitted')]}]"

    config = [f"model.name={tiny}", "env=textarena", "env.game=Wordle-v0", "env.deals=30"]
    episodes = [episode for group in play(config, guess, tasks=12, context=4000) for episode in group.episodes]
    assert {(len(episode.calls), episode.score.value) for episode in episodes} == {(1, 1), (2, 1), (3, 1)}


def test_wordle_draws_no_secret_that_no_guess_can_match(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("NLTK_DATA", str(tmp_path))
    word_lists(".", ["apple", "Abner"])
    config = [f"model.name={tiny}", "env=textarena", "env.game=Wordle-v0-hardcore", "env.deals=30"]
    assert [group.rewards for group in play(config, lambda _: "[apple]", tasks=12, context=4000)] == [[1]] * 12
