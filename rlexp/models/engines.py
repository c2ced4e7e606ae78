"""Two ways to get the next hidden state of every running sequence."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlexp.core.models import Completion, Request
from rlexp.models.network import Cache, Network
from rlexp.models.settings import SPARE_STATES
from rlexp.models.tree import ROOT, Branch

PREFILL_TOKENS = 1024


@dataclass(eq=False)
class Sequence:
    request: Request
    result: asyncio.Future[Completion]
    rng: random.Random
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    stopped: bool = False

    def add(self, token: int, logprob: float, version: int) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        texts = self.request.stop_texts
        self.stopped = token in self.request.stop_ids or bool(texts and texts.reached(self.ids))

    @property
    def tokens(self) -> list[int]:
        return self.request.prompt_ids + self.ids

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.ids) >= self.request.max_tokens or self.result.cancelled()


class Engine(Protocol):
    @property
    def running(self) -> list[Sequence]: ...

    def advance(self, waiting: deque[Sequence]) -> tuple[list[Sequence], Tensor, list[int]]:
        """Admits what fits and runs the model once: the sequences served, hidden states, and each one's row."""


class TreeEngine:
    """Continuous batching over a trie of tokens: what two sequences share is computed and stored once."""

    def __init__(self, network: Network, max_batch: int, cache_tokens: int) -> None:
        self._network = network
        self._max_batch = max_batch
        self._cache_tokens = cache_tokens
        self._cache = Cache(cache_tokens)
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) → slot
        network.activations.follow(self._children)
        self._free: list[int] = []
        self._paths: dict[Sequence, list[int]] = {}

    @property
    def running(self) -> list[Sequence]:
        return list(self._paths)

    def advance(self, waiting: deque[Sequence]) -> tuple[list[Sequence], Tensor, list[int]]:
        self._paths = {sequence: path for sequence, path in self._paths.items() if not sequence.ended}
        if len(self._children) > self._cache_tokens:
            self._evict()
        rows: dict[int, int] = {}  # slot → its row in this pass
        branches: list[Branch] = []
        served: list[Sequence] = []
        self._cache.states.wanted = set()
        self._cache.states.spent = set()
        while waiting and self._fits(waiting[0]):
            if len(rows) >= PREFILL_TOKENS and waiting[0].tokens != served[-1].tokens:
                break
            served.append(sequence := waiting.popleft())
            self._paths[sequence] = []
            branches += self._extend(sequence, sequence.tokens, rows)
        if not served:
            served = self.running
            self._cache.states.spent = {path[-1] for path in self._paths.values()}
            for sequence in served:
                branches += self._extend(sequence, sequence.ids[-1:], rows)
        if not served:
            return [], torch.empty(0), []
        hidden = self._network.tree(branches, self._cache)
        self._drop_old_states()
        wanted, index = np.unique([rows[self._paths[sequence][-1]] for sequence in served], return_inverse=True)
        return served, hidden[wanted], index.tolist()

    def _extend(self, sequence: Sequence, tokens: list[int], rows: dict[int, int]) -> list[Branch]:
        """Walks down the trie. Returns the branch that this pass must compute for it, if any."""
        path = self._paths[sequence]
        new = 0
        for token in tokens:
            edge = (path[-1] if path else ROOT, token)
            if edge not in self._children:
                self._children[edge] = self._free.pop() if self._free else len(self._children)
                new += 1
            path.append(self._children[edge])
        self._cache.states.wanted.add(path[-1])
        if path[-1] in rows:
            return []
        new = max(new, 1)  # hidden states are not kept, so a last token that is cached is run again
        if self._network.has_scans:
            new = self._since_last_state(path, new, rows)
        for slot in path[-new:]:
            rows[slot] = len(rows)
        return [Branch(np.array(path), tokens[-new:])]

    def _since_last_state(self, path: list[int], new: int, rows: dict[int, int]) -> int:
        """Cached tokens after it are run again. Where this path forks, others may too, so a state is kept there."""
        states = self._cache.states
        states.wanted.update(path[-new - 1 : -new])
        while new < len(path) and path[-new - 1] not in rows and path[-new - 1] not in states.rows:
            new += 1
        return new

    def _drop_old_states(self) -> None:
        states = self._cache.states
        if (excess := len(states.rows) - self._max_batch - SPARE_STATES) > 0:
            tips = {path[-1] for path in self._paths.values()}
            states.forget([slot for slot in states.rows if slot not in tips][:excess])

    def _fits(self, newcomer: Sequence) -> bool:
        if not self._paths:
            return True
        if len(self._paths) >= self._max_batch:
            return False
        requests = [sequence.request for sequence in (*self._paths, newcomer)]
        prompts = {tuple(request.prompt_ids) for request in requests}
        return sum(map(len, prompts)) + sum(request.max_tokens for request in requests) <= self._cache_tokens

    def _evict(self) -> None:
        live = {slot for path in self._paths.values() for slot in path}
        dead = [slot for slot in self._children.values() if slot not in live]
        self._cache.forget(dead)
        self._network.activations.forget(dead)
        self._free += dead
        for edge in [edge for edge, slot in self._children.items() if slot not in live]:
            del self._children[edge]


class PlainEngine:
    """For any architecture: waves of equally long prompts, on the model's own cache, with no padding."""

    def __init__(self, network: Network, max_batch: int, cache_tokens: int) -> None:
        self._network = network
        self._max_batch = max_batch
        self._cache_tokens = cache_tokens
        self._cache: Any = None
        self.running: list[Sequence] = []

    def advance(self, waiting: deque[Sequence]) -> tuple[list[Sequence], Tensor, list[int]]:
        if all(sequence.ended for sequence in self.running):
            self.running = self._wave(waiting)
            self._cache = None
        if not self.running:
            return [], torch.empty(0), []
        if self._cache is None:
            ids = [sequence.tokens for sequence in self.running]
        else:
            ids = [sequence.tokens[-1:] for sequence in self.running]
        batch = torch.tensor(ids, device=self._network.device)
        output = self._network.flat(batch, use_cache=True, cache=self._cache)
        self._cache = output.cache
        rows = [row for row, sequence in enumerate(self.running) if not sequence.ended]
        return [self.running[row] for row in rows], output.last_hidden_state[rows, -1], list(range(len(rows)))

    def _wave(self, waiting: deque[Sequence]) -> list[Sequence]:
        if not waiting:
            return []
        length = len(waiting[0].tokens)
        size = min(self._max_batch, max(1, self._cache_tokens // (length + waiting[0].request.max_tokens)))
        wave = [sequence for sequence in waiting if len(sequence.tokens) == length][:size]
        for sequence in wave:
            waiting.remove(sequence)
        return wave
