"""One game: each seat's conversation, and what each seat earns."""

import asyncio
from collections.abc import Callable
from typing import Any

import rlexp
from rlexp_textarena.solvers import Messages

Turn = dict[str, Any]
# These games take any text as a move, even none.
ANY_TEXT = (
    "DontSayIt",
    "IteratedPrisonersDilemma",
    "SimpleBlindAuction",
    "SimpleNegotiation",
    "Taboo",
    "ThreePlayerIPD",
)
# It takes no skill to finish these within the rules.
EASILY_FINISHED = (*ANY_TEXT, "Codenames", "IteratedTwoThirdsAverage", "MemoryGame", "PublicGoodsGame")
# These pay a tie of all players as a win for each, which one constant reply achieves in self-play.
TIE_WINS = ("MarketEntryGame", "PublicGoodsGame")


class Match:
    """With an `opponent`, the policy has only the seat `own`."""

    reference: Callable[[], str]

    def __init__(self, task: rlexp.Task, first: Turn, move: Callable[[str], Turn], opponent: Any = None) -> None:
        self._task = task
        self._turn = first
        self._move = move
        self._opponent = opponent
        self._family = first["family"]
        self._seats = range(first["players"])
        self._own = task.answer["seed"] % len(self._seats)
        self._talks: list[Messages] = [[] for _ in self._seats]
        # Why the seat to move lost on the spot, if it did.
        self._forfeit = ""

    @property
    def messages(self) -> Messages:
        """Of the seat to move."""
        return self._talks[self._turn["seat"]]

    async def solve(self, policy: rlexp.Policy) -> None:
        while "rewards" not in self._turn and not self._forfeit:
            self.messages.append({"role": "user", "content": self._turn["text"]})
            action = await self._ask(policy)
            if action is None:
                self._forfeit = "its reply was cut off"
                break
            if self._family in ANY_TEXT and not action.strip():
                self._forfeit = "its reply is empty"
                break
            turn = await asyncio.to_thread(self._move, action)
            if "refused" in turn:
                raise rlexp.Fault(f"The game cannot go on: {turn['refused']}.")
            if "failed" in turn:  # or breaking the game would be a way out of a lost one
                self._forfeit = f"the game failed on its reply ({turn['failed']})"
            else:
                self._turn = turn
        if not policy.calls:
            raise rlexp.Fault("The game ended before the policy had a move. Check that models.opponent can play it.")

    async def _ask(self, policy: rlexp.Policy) -> str | None:
        """The reply without its thinking, which neither the game nor another seat gets. None if it was cut off."""
        seat = self._turn["seat"]
        messages = list(self.messages)
        if self._opponent and seat != self._own:
            reply = await self._opponent.chat(messages, seed=self._task.answer["seed"])
            message = reply.message
            call = rlexp.Call(finish=reply.finish)
        else:
            message = await policy.chat(messages, role=f"player{seat}")
            call = policy.calls[-1]
        self.messages.append(message)
        said = rlexp.Episode(task=self._task, response=call.text or message["content"], calls=[call])
        return None if call.finish == "length" else said.final

    def score(self, episode: rlexp.Episode) -> rlexp.Score:
        rewards, at_fault, reason = self._outcome(episode)
        if len(self._seats) == 1 or self._opponent:
            parts = {"forfeit": float(self._own in at_fault)}
            if self._opponent:
                parts["opponent_forfeit"] = float(bool(at_fault - {self._own}))
            return rlexp.Score(value=rewards[self._own], correct=rewards[self._own] >= 1, reason=reason, parts=parts)
        # In a zero-sum game the seats' mean is 0 at any skill, so the value tells how often the rules were kept.
        roles = {f"player{seat}": reward for seat, reward in enumerate(rewards)}
        finished = "rewards" in self._turn and not at_fault
        if self._family in EASILY_FINISHED:
            parts = roles | {"finished": float(finished)}
            return rlexp.Score(value=0, reason=reason, parts=parts, roles=roles)
        return rlexp.Score(value=float(finished), reason=reason, parts=roles, roles=roles)

    def _outcome(self, episode: rlexp.Episode) -> tuple[list[float], set[int], str]:
        """Each seat's reward, the seats that forfeited, and why."""
        invalid = set(self._turn["invalid"])
        others = len(self._seats) - 1
        if "rewards" in self._turn:
            return self._paid(invalid), invalid, self._turn["reason"]
        if not (self._forfeit or episode.cut_off):
            raise rlexp.Fault("The game was not played to its end. env=textarena needs agent=default.")
        if self._forfeit or episode.status == "truncated" or not others:
            at_fault = invalid | {self._turn["seat"]}
            rewards = [-1.0 if seat in at_fault else 1 / others for seat in self._seats]
            return rewards, at_fault, f"player {self._turn['seat']} forfeits: {self._forfeit or episode.ending}"
        return [-1.0 if seat in invalid else 0.0 for seat in self._seats], invalid, f"a draw: {episode.ending}"

    def _paid(self, invalid: set[int]) -> list[float]:
        rewards = self._turn["rewards"]
        if len(self._seats) == 1 and invalid:  # the game pays for progress, so giving up would earn nearly as much
            return [max(-1.0, min(rewards[0] or 0, 1) - 1)]
        if None in rewards:
            raise rlexp.Fault(f"The game ended without a reward for each seat: {self._turn['reason']}")
        if self._family in TIE_WINS and min(rewards) == 1:
            return [0.0] * len(rewards)
        return rewards
