"""Attention over a prefix tree, for the sampler and the learner alike.

The model sees the tree's new tokens as one flat sequence. Queries are cut into small blocks, and each
block gathers only the keys on its own paths. So memory grows with tokens × depth, not with tokens².
"""

import itertools
import sys
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from rlexp.models.tree import Branch, Tables, shared_length

# By the implementation that plain rows go on using.
NAMES = {"sdpa": "rlexp_tree", "eager": "rlexp_tree_own"}
MIN_BLOCK = 48
# Blocks are longer in a deep tree, so that a key is gathered about this many times at most.
BLOCKS_PER_PATH = 8


class Scores(NamedTuple):
    """How a layer scores its keys."""

    scale: float | None
    # It counts the query's own token.
    window: int | None = None
    cap: float | None = None
    # For each head, the score of a key that has no value.
    sinks: Tensor | None = None

    def bias(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """From how far back each key lies. One that is no ancestor has a negative distance."""
        hidden = (distances < 0) | (distances >= self.window) if self.window else distances < 0
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def weigh(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scores: Scores) -> Tensor:
    """All are (blocks, key heads, tokens, size). Heads that share keys are further queries, next to each other."""
    if scores.cap is None and scores.sinks is None:
        return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scores.scale)
    logits = query @ key.mT * (scores.scale or query.size(-1) ** -0.5)
    if scores.cap:
        logits = (logits / scores.cap).tanh() * scores.cap
    logits = (logits + bias).float()
    if scores.sinks is not None:
        sinks = scores.sinks.float().view(key.size(1), -1, 1)
        logits = torch.cat([logits, sinks.repeat(len(query), 1, query.size(2) // sinks.size(1), 1)], -1)
    return logits.softmax(-1)[..., : key.size(2)].to(value.dtype) @ value


class AttentionPlan:
    """How one forward pass lays out its branches. Without a store, slot i must be the i-th new token."""

    def __init__(self, branches: list[Branch], device: torch.device, store: Tables | None) -> None:
        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(np.asarray(values), device=device)

        slots = np.concatenate([branch.slots for branch in branches])
        self.store = store
        self.slots = tensor(slots)
        self.capacity = int(slots.max()) + 1
        self._written = itertools.count()  # by order, not by layer, as some models run a layer several times
        self.batches = []
        # Of a key and of a value, in the layers that have run.
        self.head_sizes: set[tuple[int, int]] = set()
        self.windows: set[int | None] = set()
        self.reshapes_scores = False
        places = []
        start = 0
        for blocks in _by_length(_blocks(branches)):
            queries, keys, distances, real = _layout(blocks)
            self.batches.append(_Batch(tensor(queries), tensor(keys), tensor(distances)))
            places.append((queries[real], start + np.flatnonzero(real)))
            start += queries.size
        tokens, rows = map(np.concatenate, zip(*places, strict=True))
        self._outputs = tensor(rows[np.argsort(tokens)])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """All three are (tokens, heads, size), and so is the result."""
        self.head_sizes.add((key.size(2), value.size(2)))
        self.windows.add(scores.window)
        self.reshapes_scores |= scores.cap is not None or scores.sinks is not None
        if self.store:
            key = self.store.write(next(self._written), self.slots, key, self.capacity)
            value = self.store.write(next(self._written), self.slots, value, self.capacity)
        outputs = [batch.attend(query, key, value, scores) for batch in self.batches]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._outputs)


@dataclass
class _Batch:
    """Blocks, padded to one size: their queries, their keys, and how far back from each query each key lies."""

    queries: Tensor
    keys: Tensor
    distances: Tensor
    # Each is made once, or every layer would keep a copy for its backward pass.
    biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        blocks, width = self.queries.shape
        kv_heads = key.size(1)
        share = query.size(1) // key.size(1)
        if (kind := (scores.window, share)) not in self.biases:
            self.biases[kind] = scores.bias(self.distances, value.dtype).repeat_interleave(share, dim=1)[:, None]
        query = _gather(query, self.queries).unflatten(1, (kv_heads, share)).transpose(2, 3).flatten(2, 3)
        out = weigh(query, _gather(key, self.keys), _gather(value, self.keys), self.biases[kind], scores)
        return out.unflatten(2, (width, share)).transpose(1, 2).reshape(blocks * width, kv_heads * share, -1)


def _gather(states: Tensor, index: Tensor) -> Tensor:
    return states.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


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
    """Padded queries and keys, how far back each key lies, and which queries are not padding."""
    counts = np.array([sum(count for _, count in block.pieces) for block in blocks])
    offsets = np.arange(counts.max())
    real = offsets < counts[:, None]
    queries = (np.array([[block.first] for block in blocks]) + offsets) * real
    keys = np.empty((len(blocks), max(len(block.keys) for block in blocks)), dtype=np.int64)
    distances = np.full((*queries.shape, keys.shape[1]), -1, dtype=np.int32)
    for b, block in enumerate(blocks):
        keys[b] = block.keys[0]  # padding must name a slot that was written: a masked NaN is still NaN
        keys[b, : len(block.keys)] = block.keys
        row = 0
        for path, count in block.pieces:
            depths = np.arange(len(path), dtype=np.int32)
            distances[b][row : row + count, np.searchsorted(block.keys, path)] = depths[-count:, None] - depths
            row += count
        distances[b, row:, 0] = 0
    return queries, keys, distances, real


def _attention(
    plain: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    plan = options.pop("tree_plan", None)
    if plan is None:
        return plain(module, query, key, value, attention_mask, **options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scores = Scores(*map(options.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    return plan.attend(query, key, value, scores)[None], None


def _eager(module: nn.Module, *args: Any, **options: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


for _name, _plain, _mask in (("sdpa", sdpa_attention_forward, sdpa_mask), ("eager", _eager, eager_mask)):
    AttentionInterface.register(NAMES[_name], partial(_attention, _plain))
    AttentionMaskInterface.register(NAMES[_name], _mask)
