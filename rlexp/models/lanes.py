"""Attention for decoding long replies. Each sequence has a lane, in which its keys lie side by side.

Blocks would gather every key again for each token. A lane is filled once, and then gains one key a pass.
"""

from collections.abc import Hashable
from itertools import count, pairwise

import numpy as np
import torch
from torch import Tensor

from rlexp.models.attention import Scores, weigh
from rlexp.models.tree import Branch, Tables, shared_length

# Lanes repeat what sequences share. Up to so many copies of the mean key, that costs less than gathering.
MOST_COPIES = 4
GROWTH = 64


class Lanes:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        # Each is (lanes, heads, tokens, size).
        self.tensors: dict[Hashable, Tensor] = {}
        self.shape = (0, 0)
        # The lane that ends in each slot.
        self.tips: dict[int, int] = {}

    def suit(self, branches: list[Branch]) -> bool:
        if any(len(branch.tokens) > 1 for branch in branches):
            return False
        lengths = [len(branch.path) for branch in branches]
        if len(branches) * (max(lengths) + GROWTH) > self._most_tokens:
            return False
        shared = sum(shared_length(a.path, b.path) for a, b in pairwise(branches))
        return len(branches) * max(lengths) <= MOST_COPIES * (sum(lengths) - shared)

    def assign(self, branches: list[Branch]) -> tuple[list[int], list[int]]:
        """Each branch's lane, and the branches whose lanes must be filled first. The lanes in use leave no gap."""
        longest = max(len(branch.path) for branch in branches)
        if len(branches) > self.shape[0] or longest > self.shape[1]:
            self.shape = (len(branches), longest + GROWTH)
            self.tensors = {}
            self.tips = {}
        lanes = [self.tips.pop(int(branch.path[-2]), -1) if branch.start else -1 for branch in branches]
        moved = [number for number, lane in enumerate(lanes) if not 0 <= lane < len(branches)]
        for number, lane in zip(moved, sorted(set(range(len(branches))) - set(lanes)), strict=True):
            lanes[number] = lane
        self.tips = {int(branch.path[-1]): lane for branch, lane in zip(branches, lanes, strict=True)}
        return lanes, moved


class LanePlan:
    def __init__(self, branches: list[Branch], device: torch.device, store: Tables, lanes: Lanes) -> None:
        def tensor(values: object) -> Tensor:
            return torch.as_tensor(np.asarray(values), device=device)

        own, moved = lanes.assign(branches)
        self._store = store
        self._lanes = lanes
        self._written = count()
        self._own = tensor(own)
        self._by_lane = tensor(np.argsort(own))
        self._slots = tensor([branch.path[-1] for branch in branches])
        self._capacity = int(self._slots.max()) + 1
        self._depths = tensor([branch.start for branch in branches])
        self._moved = [(own[number], tensor(branches[number].path)) for number in moved]
        self._longest = int(self._depths.max()) + 1
        self._distances = (self._depths[self._by_lane, None] - tensor(np.arange(self._longest)))[:, None, None]
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """All three are (tokens, heads, size), and so is the result."""
        if scores.window not in self._biases:
            self._biases[scores.window] = scores.bias(self._distances, value.dtype)
        queries = query.index_select(0, self._by_lane).unflatten(1, (key.size(1), -1))
        keys = self._write(next(self._written), key)
        values = self._write(next(self._written), value)
        output = weigh(queries, keys, values, self._biases[scores.window], scores)
        return output.flatten(1, 2).index_select(0, self._own)

    def _write(self, name: Hashable, states: Tensor) -> Tensor:
        stored = self._store.write(name, self._slots, states, self._capacity)
        lanes = self._lanes
        if name not in lanes.tensors:  # zeros, as a masked NaN is still NaN
            lanes.tensors[name] = states.new_zeros(lanes.shape[0], states.size(1), lanes.shape[1], states.size(2))
        held = lanes.tensors[name]
        for lane, path in self._moved:
            held[lane, :, : len(path)] = stored.index_select(0, path).transpose(0, 1)
        held[self._own, :, self._depths] = states
        return held[: len(states), :, : self._longest]
