"""Wordle, on a word list of our own in the place where `rlexp install wordle` puts NLTK's."""

import pytest
from helpers import play, write
from rlexp_textarena import TextArena

import rlexp
from rlexp.launch.word_lists import PARTS, WORDS

SECRETS = ["apple", "brick", "cloud"]


def test_wordle_names_its_install_and_then_plays(tiny, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "NLTK_DATA"):
        monkeypatch.setenv(name, str(tmp_path))
    env = TextArena(game="Wordle-v0")
    with pytest.raises(rlexp.UserError, match="rlexp install wordle"):
        env.tasks("train")
    env._link.close()
    for name in ("en", "en-basic"):
        write(f"rlexp/wordle/{WORDS}/{name}", "\n".join(SECRETS))
    for file, text in zip(PARTS, ["{}", "{}", '["NN"]'], strict=True):
        write(f"rlexp/wordle/{file}", text)

    def guess(prompt):
        return f"[{SECRETS[prompt.count('You submitted')]}]"

    config = [f"model.name={tiny}", "env=textarena", "env.game=Wordle-v0", "env.deals=30"]
    episodes = [episode for group in play(config, guess, tasks=12, context=4000) for episode in group.episodes]
    assert {(len(episode.calls), episode.score.value) for episode in episodes} == {(1, 1), (2, 1), (3, 1)}
