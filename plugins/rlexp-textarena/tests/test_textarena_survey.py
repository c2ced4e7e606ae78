"""`rlexp check` on every game, against the README's tables."""

import re
import sys
from pathlib import Path

import pytest
from helpers import need
from rlexp_textarena import TextArena, host, link

import rlexp
from rlexp.core.files import cache_folder
from rlexp.jobs.check import audit
from rlexp.jobs.check.report import Line

README = Path(__file__).parents[1] / "README.md"
WORDS = (*host.WORD_GAMES, "Hangman", "LetterAuction", "WordSearch")


def first_variants():
    from textarena.envs.registration import ENV_REGISTRY

    return list({spec.entry_point: name for name, spec in reversed(ENV_REGISTRY.items())}.values())[::-1]


def listed():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", README.read_text().partition("## Games")[2], re.MULTILINE)
    found = {}
    for verdict, games in rows:
        for game in games.split(", "):
            found.setdefault(game, set()).add(verdict)
    return found


def findings(game):
    try:
        rlexp.assert_sound(f"env.game={game}", "env=textarena", "env.deals=30", "check.tasks=4", "env.move_seconds=1")
    except rlexp.UserError as error:
        print(game, error)
        return {"refused"}
    except AssertionError as error:
        return set(re.findall(r"FAIL +(\w+)", str(error)))
    return set()


@pytest.fixture
def two_processes(monkeypatch):
    """All games share them, as new ones for each would take most of the time."""
    first = link._new_process()
    second = link._new_process()

    async def stability(settings, drawn):
        again = TextArena(game=settings.env.game, deals=settings.env.deals)
        again._link._process = second
        same = all(again.tasks(split) == settings.env.tasks(split) for split in ("train", "eval"))
        return Line("stable", "ok" if same else "FAIL", "in another process")

    monkeypatch.setattr(audit, "stability", stability)
    monkeypatch.setattr(link, "_new_process", lambda: first)
    monkeypatch.setattr(link.Link, "close", lambda _: None)
    yield
    first.kill()
    second.kill()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("of_words", [False, True], ids=["others", "word_games"])
def test_the_readme_lists_the_games_that_fail(offline, two_processes, of_words):
    need(not of_words or cache_folder("wordle/.installed").exists(), "needs `rlexp install wordle`")
    newer = re.search(r"\| ([\w, ]+) \| They need Python 3\.12", README.read_text())[1].split(", ")
    unknown = newer if sys.version_info >= (3, 12) else []
    games = {game.partition("-v0")[0]: game for game in first_variants()}
    games = {name: game for name, game in games.items() if name not in unknown and (name in WORDS) == of_words}
    failing = {name: found for name, game in games.items() if (found := findings(game))}
    assert failing == {name: found for name, found in listed().items() if name in games}
