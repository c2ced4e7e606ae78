"""Which rank gets which rows, so that none waits long for another."""

from bisect import bisect_left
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


def in_rounds(rows: list[Row], ranks: int, budget: int) -> list[list[list[Row]]]:
    """Each rank's packs under FSDP, where ranks meet in every pass. Packs of about the same cost share a round."""
    order = LexicalOrder(rows)

    def cost(pack: range) -> float:
        spans = [(order.shared[place] if place > pack.start else 0, order.lengths[place]) for place in pack]
        return PASS_TOKENS + sum(end - start + (end**2 - start**2) / ATTENTION_TOKENS for start, end in spans)

    # Smaller packs may fill the last round better.
    budgets = [budget * SMALLER**step for step in range(64) if not step or budget * SMALLER**step >= PASS_TOKENS]
    ways = (sorted(order.cut(own, KEYS_PER_TOKEN), key=cost, reverse=True) for own in budgets)
    packs = min(ways, key=lambda packs: sum(map(cost, packs[::ranks])))
    return [[order.rows[pack.start : pack.stop] for pack in packs[rank::ranks]] for rank in range(ranks)]
