"""Attention over a prefix tree, for the sampler and the learner alike.

The model sees the tree's new tokens as one flat sequence. Queries are cut into small blocks, and each
block gathers only the keys on its own paths. So memory grows with tokens × depth, not with tokens².
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "rlexp_tree"
MIN_BLOCK = 48
# Blocks are longer in a deep tree, so that a key is gathered about this many times at most.
BLOCKS_PER_PATH = 8


@dataclass(frozen=True)
class Branch:
    """A path from the root, as slots of keys, and the tokens at its end that are to be computed."""

    path: np.ndarray
    tokens: list[int]

    @property
    def depths(self) -> np.ndarray:
        """Of its new tokens."""
        return np.arange(len(self.path) - len(self.tokens), len(self.path))


class KeyValueStore:
    """Each layer's keys and values by slot. It grows as slots are used."""

    def __init__(self) -> None:
        self._layers: dict[tuple[int, int], Tensor] = {}

    def write(self, name: tuple[int, int], plan: "AttentionPlan", states: Tensor) -> Tensor:
        held = self._layers.get(name, states[:0])
        if len(held) < plan.capacity:
            grown = states.new_empty((max(plan.capacity, len(held) * 3 // 2, 512), *states.shape[1:]))
            grown[: len(held)] = held
            held = self._layers[name] = grown
        return held.index_copy_(0, plan.slots, states)


class AttentionPlan:
    """How one forward pass lays out its branches. Without a store, slot i must be the i-th new token."""

    def __init__(self, branches: list[Branch], device: torch.device, store: KeyValueStore | None) -> None:
        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(np.asarray(values), device=device)

        slots = np.concatenate([branch.path[-len(branch.tokens) :] for branch in branches])
        self.store = store
        self.slots = tensor(slots)
        self.capacity = int(slots.max()) + 1
        self.batches = []
        # Of a key and of a value, in the layers that have run.
        self.head_sizes: set[tuple[int, int]] = set()
        places = []
        start = 0
        for blocks in _by_length(_blocks(branches)):
            queries, keys, visible, real = _layout(blocks)
            self.batches.append(_Batch(tensor(queries), tensor(keys), tensor(visible)))
            places.append((queries[real], start + np.flatnonzero(real)))
            start += queries.size
        tokens, rows = map(np.concatenate, zip(*places, strict=True))
        self._outputs = tensor(rows[np.argsort(tokens)])

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """All three are (tokens, heads, size), and so is the result. No path here is longer than a window."""
        self.head_sizes.add((key.size(2), value.size(2)))
        if self.store:
            key = self.store.write((id(layer), 0), self, key)
            value = self.store.write((id(layer), 1), self, value)
        outputs = [batch.attend(query, key, value, scale) for batch in self.batches]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._outputs)


@dataclass
class _Batch:
    """Blocks, padded to one size: their queries, their keys, and which query sees which key."""

    queries: Tensor
    keys: Tensor
    visible: Tensor
    bias: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        blocks, width = self.queries.shape
        kv_heads = key.size(1)
        share = query.size(1) // key.size(1)
        if self.bias is None:  # made once, or each layer would keep a copy for its backward pass
            hidden = ~self.visible.repeat_interleave(share, dim=1)[:, None]
            self.bias = torch.zeros_like(hidden, dtype=value.dtype).masked_fill_(hidden, -torch.inf)
        # Heads that share keys become extra queries, so that keys are not repeated for them.
        query = _gather(query, self.queries).unflatten(1, (kv_heads, share)).transpose(2, 3).flatten(2, 3)
        out = torch.nn.functional.scaled_dot_product_attention(
            query, _gather(key, self.keys), _gather(value, self.keys), attn_mask=self.bias, scale=scale
        )
        return out.unflatten(2, (width, share)).transpose(1, 2).reshape(blocks * width, kv_heads * share, -1)


def _gather(states: Tensor, index: Tensor) -> Tensor:
    return states.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differs = np.flatnonzero(a[:size] != b[:size])
    return int(differs[0]) if len(differs) else size


@dataclass
class _Block:
    """Consecutive queries from `first` on. Each piece is a path, and how many slots at its end are queries."""

    first: int
    pieces: list[tuple[np.ndarray, int]]

    @cached_property
    def keys(self) -> np.ndarray:
        return np.unique(np.concatenate([path for path, _ in self.pieces]))


def _blocks(branches: list[Branch]) -> list[_Block]:
    """Neighbours go in one block while they share most of their keys."""
    width = max(MIN_BLOCK, max(len(branch.path) for branch in branches) // BLOCKS_PER_PATH)
    if all(len(branch.tokens) == 1 for branch in branches):
        width = 8  # in decoding, a wider block mostly adds keys that its queries cannot see
    blocks: list[_Block] = []
    room = placed = 0
    for branch in branches:
        done = len(branch.path) - len(branch.tokens)
        if room:
            last = blocks[-1].pieces[-1][0]
            room = room if 4 * shared_length(last, branch.path) >= 3 * max(done, len(last)) else 0
        while done < len(branch.path):
            if not room:
                blocks.append(_Block(placed, []))
                room = width
            count = min(room, len(branch.path) - done)
            done = done + count
            room = room - count
            placed = placed + count
            blocks[-1].pieces.append((branch.path[:done], count))
    return blocks


def _by_length(blocks: list[_Block]) -> list[list[_Block]]:
    """Blocks with about as many keys share a batch, which keeps padding small."""
    batches: list[list[_Block]] = []
    for block in sorted(blocks, key=lambda block: len(block.keys)):
        if not batches or len(block.keys) > 1.25 * len(batches[-1][0].keys) + 16:
            batches.append([])
        batches[-1].append(block)
    return batches


def _layout(blocks: list[_Block]) -> tuple[np.ndarray, ...]:
    """Padded queries and keys, which query sees which key, and which queries are not padding."""
    counts = np.array([sum(count for _, count in block.pieces) for block in blocks])
    offsets = np.arange(counts.max())
    real = offsets < counts[:, None]
    queries = (np.array([[block.first] for block in blocks]) + offsets) * real
    keys = np.empty((len(blocks), max(len(block.keys) for block in blocks)), dtype=np.int64)
    visible = np.zeros((*queries.shape, keys.shape[1]), dtype=bool)
    for b, block in enumerate(blocks):
        keys[b] = block.keys[0]  # padding must name a slot that was written: a masked NaN is still NaN
        keys[b, : len(block.keys)] = block.keys
        row = 0
        for path, count in block.pieces:
            causal = np.tri(count, len(path), len(path) - count, dtype=bool)
            visible[b][row : row + count, np.searchsorted(block.keys, path)] = causal
            row += count
        visible[b, row:, 0] = True
    return queries, keys, visible, real


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    plan = options.pop("tree_plan", None)
    if plan is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return plan.attend(module, query, key, value, options.get("scaling"), options.get("sliding_window"))[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
