"""Which rank gets which rows, so that none waits long for another."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import accumulate

from rlexp.core.records import Row
from rlexp.models.packing import LexicalOrder
from rlexp.models.varlen import KEYS_PER_TOKEN

# In a row of about this length, attention takes as long as the rest of a pass, for models of 1B to 30B.
ATTENTION_TOKENS = 50_000
# Each pass gathers all weights, which takes about as long as so many tokens do.
PASS_TOKENS = 256
# Each budget that is tried is this share of the one before.
SMALLER = 0.9


def balanced(rows: list[Row], ranks: int) -> list[list[Row]]:
    """About the same tokens for each rank. Rows stay in lexical order, so that most keep their shared prefixes."""
    rows = sorted(rows, key=lambda row: row.ids)
    ends = list(accumulate(len(row.ids) for row in rows))
    middles = [end - len(row.ids) / 2 for end, row in zip(ends, rows, strict=True)]
    cuts = [bisect_left(middles, max(ends, default=0) * rank / ranks) for rank in range(ranks + 1)]
    return [rows[cuts[rank] : cuts[rank + 1]] for rank in range(ranks)]


@dataclass(order=True)
class _Load:
    """What a rank does in one round."""

    cost: float = PASS_TOKENS
    tokens: int = 0
    keys: int = 0
    pieces: list[range] = field(default_factory=list, compare=False)

    def add(self, other: "_Load") -> None:
        self.cost += other.cost - PASS_TOKENS
        self.tokens += other.tokens
        self.keys += other.keys
        self.pieces += other.pieces

    def fits(self, budget: int) -> bool:
        return len(self.pieces) == 1 or (self.tokens <= budget and self.keys <= KEYS_PER_TOKEN * budget)


def in_rounds(rows: list[Row], ranks: int, budget: int) -> list[list[list[Row]]]:
    """Each rank's packs under FSDP, where ranks meet in every pass. Packs of about the same cost share a round."""
    order = LexicalOrder(rows)

    def load(pack: range) -> _Load:
        spans = [(order.shared[place] if place > pack.start else 0, order.lengths[place]) for place in pack]
        tokens = sum(end - start for start, end in spans)
        attention = sum(end**2 - start**2 for start, end in spans) / ATTENTION_TOKENS
        return _Load(PASS_TOKENS + tokens + attention, tokens, sum(end for _, end in spans), [pack])

    # Smaller packs may fill the last round better, or be put together more evenly.
    budgets = [budget * SMALLER**step for step in range(64) if not step or budget * SMALLER**step >= PASS_TOKENS]
    ways = []
    for own in budgets:
        loads = sorted(map(load, order.cut(own, KEYS_PER_TOKEN)), reverse=True)
        rounds = math.ceil(sum(one.tokens for one in loads) / (ranks * budget))
        ways += [loads, _merged(loads, rounds * ranks), _merged(loads, (rounds + 1) * ranks)]
    fitting = (way for way in ways if all(one.fits(budget) for one in way))
    best = min(fitting, key=lambda way: sum(one.cost for one in way[::ranks]))
    packs = [[order.rows[place] for piece in one.pieces for place in piece] for one in best]
    return [packs[rank::ranks] for rank in range(ranks)]


def _merged(loads: list[_Load], count: int) -> list[_Load]:
    """Each, from the largest, joins the lightest of so many."""
    merged = [_Load() for _ in loads[:count]]
    for load in loads:
        lightest = heappop(merged)
        lightest.add(load)
        heappush(merged, lightest)
    return sorted(merged, reverse=True)
