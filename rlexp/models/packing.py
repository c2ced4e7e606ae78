"""Rows to packs: what one forward and backward pass holds, under a token budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlexp.core.records import Row
from rlexp.models.network import Network
from rlexp.models.tree import Branch, shared_length


def _inputs(row: Row) -> list[int]:
    """A row's last trained token is only a target, and what follows it affects nothing."""
    return row.ids[: row.positions[-1]]


@dataclass
class TreePack:
    """Rows in lexical order, each adding what it does not share with the one before."""

    rows: list[Row] = field(default_factory=list)
    paths: list[np.ndarray] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    tokens: int = 0

    def add(self, row: Row, shared: int) -> None:
        new = _inputs(row)[shared:]
        path = np.arange(self.tokens, self.tokens + len(new))
        if shared:
            path = np.concatenate([self.paths[-1][:shared], path])
        self.rows.append(row)
        self.paths.append(path)
        if new:
            self.branches.append(Branch(path, new))
        self.tokens += len(new)

    def hidden(self, network: Network) -> tuple[Tensor, np.ndarray]:
        """Hidden states, and the one that predicts each trained token."""
        nodes = [path[np.array(row.positions) - 1] for row, path in zip(self.rows, self.paths, strict=True)]
        return network.tree(self.branches), np.concatenate(nodes)


@dataclass
class FlatPack:
    """Rows side by side, the longest first. Padding is on the right, where no real token sees it."""

    rows: list[Row]

    @property
    def width(self) -> int:
        return self.rows[0].positions[-1]

    @property
    def tokens(self) -> int:
        return len(self.rows) * self.width

    def hidden(self, network: Network) -> tuple[Tensor, np.ndarray]:
        ids = pad_sequence([torch.tensor(_inputs(row)) for row in self.rows], batch_first=True)
        nodes = [i * self.width + np.array(row.positions) - 1 for i, row in enumerate(self.rows)]
        return network.flat(ids.to(network.device)).last_hidden_state.flatten(0, 1), np.concatenate(nodes)


Pack = TreePack | FlatPack


class LexicalOrder:
    """Rows in lexical order, with each one's length and what it shares with the one before."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = sorted(rows, key=_inputs)
        inputs = [np.array(_inputs(row)) for row in self.rows]
        self.lengths = [len(own) for own in inputs]
        self.shared = [shared_length(inputs[i - 1], inputs[i]) if i else 0 for i in range(len(rows))]

    def cut(self, budget: float, keys_per_token: float) -> Iterator[range]:
        """Fills each pack, then cuts it at the shallowest fork in its second half. A row's path counts as keys."""
        start = 0
        while start < len(self.rows):
            end = start + 1
            tokens = keys = self.lengths[start]
            stretched = tokens + budget // 2 if tokens > budget else budget
            while end < len(self.rows):
                # Rows that share a long prefix ride along with one that alone is over the budget.
                limit = stretched if self.shared[end] > budget // 2 else budget
                tokens += self.lengths[end] - self.shared[end]
                keys += self.lengths[end]
                if tokens > limit or keys > keys_per_token * limit:
                    break
                end += 1
            if end < len(self.rows):  # the next pack computes the shared prefix again, so cut where it is shortest
                end = min(range(end, (start + end) // 2, -1), key=self.shared.__getitem__)
            yield range(start, end)
            start = end


def tree_packs(rows: list[Row], budget: int, keys_per_token: float = math.inf) -> list[Pack]:
    order = LexicalOrder(rows)
    packs: list[Pack] = []
    for places in order.cut(budget, keys_per_token):
        packs.append(pack := TreePack())
        for place in places:
            pack.add(order.rows[place], order.shared[place] if pack.rows else 0)
    return packs


def flat_packs(rows: list[Row], budget: int) -> list[Pack]:
    packs: list[FlatPack] = []
    for row in sorted(rows, key=lambda row: -row.positions[-1]):
        if packs and packs[-1].tokens + packs[-1].width <= budget:
            packs[-1].rows.append(row)
        else:
            packs.append(FlatPack([row]))
    return list(packs)
