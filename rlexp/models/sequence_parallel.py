"""Sequence parallelism, as in DeepSpeed's Ulysses: several ranks share one pack.

Each rank holds a slice of the tokens. For attention they trade, and each has all tokens and a slice of the heads.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlexp.core.errors import UserError
from rlexp.models.attention import AttentionPlan, Scores
from rlexp.models.varlen import VarlenPlan


class SequenceGroup:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def padded(self, values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(-len(values) % self.size, *values.shape[1:])])

    def own(self, values: Tensor) -> Tensor:
        return self.padded(values).chunk(self.size)[self.rank]

    def joined(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """All ranks' values, in their places. Only this rank's have a gradient, and it counts for the whole group."""
        own = values.new_zeros(count).index_put((places,), values)
        whole = own.detach().clone()
        dist.all_reduce(whole, group=self.group)
        return whole + self.size * (own - own.detach())


class SplitPlan:
    """Attention by the plan of the whole pack, which has so many tokens."""

    def __init__(self, plan: AttentionPlan | VarlenPlan, ranks: SequenceGroup, tokens: int) -> None:
        self._plan = plan
        self._ranks = ranks
        self._tokens = tokens

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        size = self._ranks.size
        if key.size(1) % size:
            raise UserError(f"backend.sequence_parallel={size} must divide the model's {key.size(1)} key heads.")
        if scores.sinks is not None:
            scores = scores._replace(sinks=self._ranks.own(scores.sinks))
        output = self._plan.attend(self._by_head(query), self._by_head(key), self._by_head(value), scores)
        slices = self._ranks.padded(output).unflatten(0, (size, -1))
        return _AllToAll.apply(slices, self._ranks.group).transpose(0, 1).flatten(1, 2)

    def _by_head(self, states: Tensor) -> Tensor:
        slices = states.unflatten(1, (self._ranks.size, -1)).transpose(0, 1)
        return _AllToAll.apply(slices, self._ranks.group).flatten(0, 1)[: self._tokens]


class _AllToAll(torch.autograd.Function):
    """Sends slice i to rank i. It is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(context: Any, slices: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        received = slices.new_empty(slices.shape)
        dist.all_to_all_single(received, slices.contiguous(), group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, context.group), None
