"""The process that holds the games. It imports nothing of rlexp.

Games share global random state, follow the order of sets, print, download and sometimes never return.
All of that can be controlled here without touching the trainer's process.
"""

import copy
import difflib
import hashlib
import importlib
import random
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

NEED_A_MODEL = ("Debate", "GuessWho", "ScenarioPlanning", "TwentyQuestions")
START_SECONDS = 30
# Their constructors only load word lists, which takes seconds and 40 MB, and which no game changes.
WORD_GAMES = ("Codenames", "DontSayIt", "SpellingBee", "WordChains", "WordLadder", "Wordle")
# These games pick a move out of any list of them, such as their own prompt. A pattern's group tells moves apart.
MOVES = {
    "IteratedMatchingPennies": r"\[\s*([ht])(?:eads|ails)?\s*\]",
    "IteratedRockPaperScissors": r"\[([rps])(?:ock|aper|cissors)?\]",
    "IteratedUltimatumGame": r"\[(accept|reject|offer:?\s*\$?\d+)\]",
    "KuhnPoker": r"\[(check|bet|fold|call)\]",
    "MarketEntryGame": r"\[([es])\]",
    "NewRecruit": r"\[(accept|reject|propose)\]",
    "PigDice": r"\[(roll|hold)\]",
    "Snake": r"\[(up|down|left|right|[wasd])\]",
    "Surround": r"\[(up|down|left|right|[wasd])\]",
}


class TooSlow(BaseException):
    """Not an `Exception`, which games catch."""


class Refused(BaseException):
    """Nothing that a player did."""


def seal() -> None:
    """From here on, nothing in this process connects or looks up a name."""

    def refuse(event: str, _: Any) -> None:
        if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
            raise Refused("it tried to use the network")

    sys.addaudithook(refuse)


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Of processor time, so that load changes no score."""

    def stop(*_: Any) -> None:
        raise TooSlow(f"it took over {seconds:g} s")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)  # and again, for a bare `except`
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def find(name: str) -> Any:
    """The `-train` variant, whose wrappers say what a player should see."""
    from textarena.envs.registration import ENV_REGISTRY

    names = [known for known in ENV_REGISTRY if not known.endswith(("-raw", "-train"))]
    if name not in names:
        near = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        raise Refused(f"TextArena has no such game. The nearest are {near}")
    if name.split("-")[0] in NEED_A_MODEL:
        raise Refused("it calls a hosted model as its judge")
    return ENV_REGISTRY.get(f"{name}-train", ENV_REGISTRY[name])


_unplayed: dict[str, Any] = {}


def unplayed(make: Any, options: dict[str, Any]) -> Any:
    key = repr((make, options))
    if key not in _unplayed:
        game = _unplayed[key] = make(**options)
        if make.__name__ == "WordleEnv":  # it puts each guess in lower case, so a name could never be guessed
            game.word_list = [word for word in game.word_list if word.islower()]
    return _unplayed[key]


class Game:
    def __init__(self, name: str, options: dict[str, Any], players: int, seed: int) -> None:
        import numpy
        import textarena

        spec = find(name)
        self.family = name.split("-")[0]
        module, _, kind = spec.entry_point.partition(":")
        make = getattr(importlib.import_module(module), kind)
        random.seed(seed)
        numpy.random.seed(seed)
        options = copy.deepcopy(spec.kwargs) | options
        if kind == "NimEnv":  # or there would be one position, and none to hold out
            options["piles"] = [random.randint(1, most) for most in options["piles"]]
        template = unplayed(make, options) if self.family in WORD_GAMES else None
        self.shared = vars(template) if template else {}
        self.env = self.wrapped = copy.copy(template) if template else make(**options)
        wrappers = spec.default_wrappers or []
        for wrapper in wrappers:
            if issubclass(wrapper, textarena.ActionWrapper):
                self.wrapped = wrapper(self.wrapped)
        self.hides_replies = any(wrapper.__name__.startswith(("GameMessages", "GameBoard")) for wrapper in wrappers)
        self.wrapped.reset(num_players=players, seed=seed)
        self.chance = random.getstate(), numpy.random.get_state()

    def opening(self) -> str:
        """Equal for games that start alike, hidden state included."""
        own = {name: value for name, value in vars(self.env).items() if name not in self.shared}
        state = re.sub(r" at 0x\w+", "", repr([own | {"seed": None}, vars(self.env.state)]))
        return hashlib.sha256(state.encode(errors="replace")).hexdigest()[:16]

    def move(self, action: str) -> dict[str, Any]:
        import numpy

        random.setstate(self.chance[0])
        numpy.random.set_state(self.chance[1])
        done, _ = self.wrapped.step(self.unhedged(action))
        turn = self.result() if done else self.turn()
        self.chance = random.getstate(), numpy.random.get_state()
        return turn

    def unhedged(self, action: str) -> str:
        """A reply that names different moves makes none, and the game treats it as any invalid move."""
        pattern = MOVES.get(self.family)
        if not pattern or self.env.state.game_state.get("phase") == "conversation":
            return action
        named = set(re.findall(pattern, action.lower()))
        return action if len(named) < 2 else "[?]"

    def turn(self) -> dict[str, Any]:
        """Who moves, and what is new to them."""
        seat, messages = self.env.get_observation()
        boards = [place for place, (_, _, kind) in enumerate(messages) if kind.name == "GAME_BOARD"]
        lines = []
        for place, (sender, text, kind) in enumerate(messages):
            if kind.name == "PLAYER_ACTION" and (sender == seat or self.hides_replies):
                continue
            if place in boards[:-1] and self.hides_replies:
                continue
            name = self.env.state.role_mapping.get(sender, f"Player {sender}")
            lines.append(str(text) if sender == -1 else f"[{name}] {text}")
        return {"seat": int(seat), "text": "\n".join(lines) or "Your turn.", "invalid": self.invalid()}

    def invalid(self) -> list[int]:
        state = self.env.state
        if self.family in ("Snake", "Surround"):  # they end the player, and do not report why
            players = state.game_state["snakes" if self.family == "Snake" else "players"]
            return [seat for seat, player in players.items() if player.death_reason == "invalid move"]
        return [seat for seat, info in state.game_info.items() if info.get("invalid_move")]

    def result(self) -> dict[str, Any]:
        """Some games swap an invalid move's reason and reward, so a reward may be no number."""
        rewards, info = self.env.close()
        earned = [(rewards or {}).get(seat) for seat in range(self.env.state.num_players)]
        return {
            "rewards": [float(one) if isinstance(one, Real) else None for one in earned],
            "reason": str(info[0].get("reason", "the game is over")),
            "invalid": self.invalid(),
        }


class Host:
    def __init__(self) -> None:
        sys.modules.update(dict.fromkeys(("scipy", "sklearn")))  # type: ignore[arg-type]  # nltk imports them, slowly
        seal()
        importlib.import_module("nltk").download = lambda *_, **__: False  # type: ignore[attr-defined]
        self._games: dict[int, Game] = {}

    def start(self, key: int, name: str, options: dict[str, Any], players: int, seed: int) -> dict[str, Any]:
        with cpu_limit(START_SECONDS):
            game = self._games[key] = Game(name, options, players, seed)
            facts = {"opening": game.opening(), "family": game.family, "players": game.env.state.num_players}
            return facts | game.turn()

    def move(self, key: int, action: str, seconds: float) -> dict[str, Any]:
        if key not in self._games:
            raise Refused("the game was lost with its process")
        with cpu_limit(seconds):
            return self._games[key].move(action)

    def end(self, key: int) -> None:
        self._games.pop(key, None)

    def explain(self, error: BaseException) -> dict[str, Any]:
        return {"turn": explained(error)}


def explained(error: BaseException) -> dict[str, Any]:
    """What the machine lacks is refused, so that no seat is blamed for it."""
    if isinstance(error, Refused):
        return {"refused": str(error)}
    if isinstance(error, LookupError) and "nltk.download" in str(error):
        return {"refused": "it needs NLTK's data. Run `rlexp install wordle`"}
    if isinstance(error, SyntaxError) and error.msg.startswith("f-string") and sys.version_info < (3, 12):
        return {"refused": "its code needs Python 3.12 or later"}
    return {"failed": f"{type(error).__name__}: {str(error)[:300]}"}
