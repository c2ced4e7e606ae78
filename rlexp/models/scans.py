"""Convolution, linear-attention and state-space layers over a prefix tree.

Such a layer is a scan: it takes a state and a run of tokens, and gives their outputs and the next state. The tree is
cut at its forks into runs, each of which starts from the state that its parent ended with.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlexp.models.tree import ROOT, Branch, Tables

# Runs whose last state nobody needs are padded to a multiple of this, so that they share a call.
PADDING = 16
# From a batch of states, or None for the root's, and of each input, to the outputs and the last states.
Scan = Callable[..., tuple[Tensor, Tensor]]


class StateStore:
    """A state is far larger than a token's keys, so a sampler keeps those of only some slots."""

    def __init__(self) -> None:
        self.tables = Tables()
        # By slot, the oldest first.
        self.rows: dict[int, int] = {}
        # For the next pass: where to keep a state besides forks and ends, and which to drop once they are read.
        self.wanted: set[int] = set()
        self.spent: set[int] = set()

    def forget(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.rows.pop(slot, None)

    def place(self, slots: list[int]) -> list[int]:
        self.forget([*self.spent, *slots])
        taken = set(self.rows.values())
        self.rows.update(zip(slots, (row for row in count() if row not in taken), strict=False))
        return [self.rows[slot] for slot in slots]


@dataclass
class _Runs:
    """Those of one call. Each has its tokens' places in the pass, its last slot, and the slot that it follows."""

    places: list[range] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)


def _cut(branches: list[Branch], cuts: Collection[int], pads: bool) -> dict[tuple[int, bool, int], _Runs]:
    """By how many runs of this pass come before them, whether they start at the root, and their length."""
    calls: dict[tuple[int, bool, int], _Runs] = defaultdict(_Runs)
    levels: dict[int, int] = {}
    placed = 0
    for branch in branches:
        slots = branch.path[branch.start :].tolist()
        parent = int(branch.path[branch.start - 1]) if branch.start else ROOT
        stops = [place for place, slot in enumerate(slots[:-1], 1) if slot in cuts]
        for start, stop in pairwise([0, *stops, len(slots)]):
            end = slots[stop - 1]
            levels[end] = level = levels.get(parent, -1) + 1
            length = stop - start + (-(stop - start) % PADDING if pads and end not in cuts else 0)
            runs = calls[level, parent == ROOT, length]
            runs.places.append(range(placed + start, placed + stop))
            runs.ends.append(end)
            runs.parents.append(parent)
            parent = end
        placed += len(slots)
    return calls


class ScanPlan:
    def __init__(self, branches: list[Branch], device: torch.device, store: StateStore | None) -> None:
        tensor = partial(torch.tensor, device=device)
        forks = {int(branch.path[branch.start - 1]) for branch in branches if branch.start}
        cuts = forks | store.wanted if store else forks
        self._store = store
        self._scanned = count()
        self._calls = []
        places: list[int] = []
        for (level, at_root, length), runs in sorted(_cut(branches, cuts, pads=not store).items()):
            index = [[*own, *[own[0]] * (length - len(own))] for own in runs.places]
            stored = tensor([store.rows[slot] for slot in runs.parents]) if store and not (level or at_root) else None
            self._calls.append((runs, tensor(index), stored))
            places += [place for own in runs.places for place in (*own, *[sys.maxsize] * (length - len(own)))]
        self._parents = {slot for runs, _, stored in self._calls if stored is None for slot in runs.parents}
        self._order = tensor(np.argsort(places)[: sum(len(branch.tokens) for branch in branches)])
        if store:
            self._rows = [tensor(own) for own in self._place(store)]
            self._capacity = max(store.rows.values()) + 1

    def _place(self, store: StateStore) -> list[list[int]]:
        rows = iter(store.place([end for runs, _, _ in self._calls for end in runs.ends]))
        return [[next(rows) for _ in runs.ends] for runs, _, _ in self._calls]

    def scan(self, function: Scan, *inputs: Tensor) -> Tensor:
        """The inputs and the result are (1, tokens, …)."""
        name = next(self._scanned)
        states: dict[int, Tensor] = {}
        outputs = []
        ends = []
        for runs, index, stored in self._calls:
            first = None
            if self._store and stored is not None:
                first = self._store.tables[name].index_select(0, stored)
            elif runs.parents[0] != ROOT:
                first = torch.stack([states[slot] for slot in runs.parents])
            own = (values[0].index_select(0, index.flatten()).unflatten(0, index.shape) for values in inputs)
            output, last = function(first, *own)
            outputs.append(output.flatten(0, 1))
            if not self._parents.isdisjoint(runs.ends):
                states.update(zip(runs.ends, last.unbind(), strict=True))
            if self._store:
                ends.append(last)
        if self._store:  # only now, as a row may have held a state that a later call read
            for rows, last in zip(self._rows, ends, strict=True):
                self._store.tables.write(name, rows, last, self._capacity)
        return torch.cat(outputs).index_select(0, self._order)[None]


def _convolution(plain: Any, plan: ScanPlan, conv: nn.Conv1d, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    """Its state is the inputs that it looks back on."""
    reach = (conv.kernel_size[0] - 1) * conv.dilation[0]

    def scan(earlier: Tensor | None, own: Tensor) -> tuple[Tensor, Tensor]:
        whole = torch.cat([own.new_zeros(len(own), reach, own.size(2)) if earlier is None else earlier, own], 1)
        return plain(conv, whole.mT, *args, **options).mT[:, reach:], whole[:, own.size(1) :]

    return plan.scan(scan, inputs.mT).mT


def _delta_rule(plain: Any, plan: ScanPlan, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    def scan(state: Tensor | None, *own: Tensor) -> tuple[Tensor, Tensor]:
        rule = sys.modules[plain.__module__].torch_recurrent_gated_delta_rule if own[0].size(1) == 1 else plain
        given = options | {"g": own[3], "beta": own[4], "initial_state": state, "output_final_state": True}
        return rule(*own[:3], **given)

    return plan.scan(scan, *qkv, g, beta), None


def _mamba2(plain: Any, plan: ScanPlan, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any) -> Any:
    def scan(state: Tensor | None, own: Tensor, steps: Tensor, *bc: Tensor) -> tuple[Tensor, Tensor]:
        given = options | {"initial_states": state, "return_final_states": True}
        if not own.is_cuda:  # a run is padded to whole chunks, whose size only a GPU's kernel fixes
            given["chunk_size"] = min(options["chunk_size"], own.size(1))
        return plain(own, steps, a, *bc, **given)

    return plan.scan(scan, x, dt, b, c)


# By the function of transformers' that each stands in for. Those are copied into the module of each family.
RECURRENCES: dict[str, Callable[..., Any]] = {"torch_chunk_gated_delta_rule": _delta_rule, "mamba2_chunk_scan": _mamba2}
SCANS = {"causal_conv1d_forward": _convolution, **RECURRENCES}


def layer_kinds(family: ModuleType) -> set[str]:
    """The `layer_types` that are scans and can run on a tree, in that module's models."""
    if not hasattr(family, "causal_conv1d_forward"):
        return set()
    return {"conv", "linear_attention", "hybrid"} if RECURRENCES.keys() & vars(family).keys() else {"conv"}


def intercept(family: ModuleType) -> None:
    """transformers has no interface for these, as it has for attention. A call with no `scan_plan` is left alone."""
    for name in SCANS.keys() & vars(family).keys():
        if not isinstance(plain := getattr(family, name), partial):
            setattr(family, name, partial(_dispatch, SCANS[name], plain))


def _dispatch(on_tree: Any, plain: Any, *args: Any, scan_plan: ScanPlan | None = None, **options: Any) -> Any:
    if not scan_plan:
        return plain(*args, **options)
    del options["tree_plan"]
    return on_tree(plain, scan_plan, *args, **options)
