"""Which episodes report.html holds: whole groups, until its bytes are spent."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from rlexp.runs.report import logs
from rlexp.runs.report.logs import Head, Record
from rlexp.runs.report.page import size
from rlexp.runs.report.shown import shown

T = TypeVar("T")
# Texts are cut to the first of these lengths at which their group takes no more than its share.
LIMITS = (100_000, 20_000, 5000, 1500, 500, 150, 40)
# A group's share is at least this part of the page, so a run of long episodes still shows about as many groups.
FEWEST_GROUPS = 40
MOST_MISSES = 5
MOST_IMPROVED = 10


@dataclass(eq=False)
class _Group:
    log: str
    first: Head
    offsets: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


Unit = list[_Group]


def sample(run: Path, budget: int) -> dict[str, Any]:
    """`heads` and `episodes` by log, which take at most `budget` bytes in a page, and the run's `total`."""
    files = logs.episode_logs(run)
    groups, kinds = _survey(files)
    share = budget // max(min(len(groups), FEWEST_GROUPS), 1)
    heads: dict[str, list[Head]] = defaultdict(list)
    episodes: dict[str, Record] = defaultdict(dict)
    taken: set[_Group] = set()
    misses = 0
    for unit in _by_priority(groups, kinds):
        packed = {group: _pack(files[group.log], group, share) for group in unit if group not in taken}
        cost = sum(its_size + size(group.log) * 2 for group, (*_, its_size) in packed.items())
        if cost > budget:
            if (misses := misses + 1) > MOST_MISSES:
                break
            continue
        budget -= cost
        taken.update(packed)
        for group, (its_heads, its_episodes, _) in packed.items():
            heads[group.log] += its_heads
            episodes[group.log] |= its_episodes
    return {"heads": heads, "episodes": episodes, "total": sum(len(group.offsets) for group in groups)}


def _survey(files: dict[str, Path]) -> tuple[list[_Group], list[_Group]]:
    """All groups, and the last group with each kind of outcome."""
    groups: dict[tuple[Any, ...], _Group] = {}
    kinds: dict[tuple[str, ...], _Group] = {}
    for name, file in files.items():
        with open(file, "rb", buffering=1 << 17) as log:
            for head in filter(None, (logs.head_of(*entry) for entry in logs.lines(log))):
                if (key := (name, head.step, head.env, head.group_id)) not in groups:
                    groups[key] = _Group(name, head)
                groups[key].offsets.append(head.offset)
                if head.reward is not None:
                    groups[key].rewards.append(head.reward)
                kinds["fate", head.split, head.fate] = kinds["status", head.status] = groups[key]
    return list(groups.values()), list(kinds.values())


def _by_priority(groups: list[_Group], kinds: list[_Group]) -> Iterator[Unit]:
    """Every fate; then in turn a training group, and held-out tasks at their first and last; then the rest."""
    tasks: dict[tuple[str, str], Unit] = defaultdict(list)
    for group in groups:
        if group.log == "eval":
            tasks[group.first.env, group.first.task_id].append(group)
    pairs = {group: [task[0], task[-1]] for task in tasks.values() for group in (task[0], task[-1])}
    training = ([group] for group in _spread([group for group in groups if group.log == "train"]))
    held_out = (pairs[task[0]] for task in _spread(list(tasks.values())))
    yield from (pairs.get(group, [group]) for group in kinds)
    scored = [pair for task in tasks.values() if (pair := pairs[task[0]])[0].rewards and pair[1].rewards]
    by_change = sorted(scored, key=_change)
    worse = (pair for pair in by_change if _change(pair) < 0)
    better = (pair for pair in by_change[::-1][:MOST_IMPROVED] if _change(pair) > 0)
    yield from filter(None, chain.from_iterable(zip_longest(worse, better, training, held_out)))
    yield from ([group] for group in _spread(groups))


def _change(pair: Unit) -> float:
    return fmean(pair[1].rewards) - fmean(pair[0].rewards)


def _spread(entries: Sequence[T]) -> list[T]:
    """The last, the first, the middle, the quarters and so on: wherever this is stopped, it has covered the whole."""
    count = len(entries)
    parts = 1 << count.bit_length()
    order = sorted(range(parts), key=lambda n: f"{n:0{count.bit_length()}b}"[::-1])
    return [entries[place] for place in dict.fromkeys([count - 1, *(n * count // parts for n in order)]) if count]


def _pack(file: Path, group: _Group, share: int) -> tuple[list[Head], dict[Any, Record], int]:
    records = list(logs.read_at(file, group.offsets))
    heads = [Head(offset, *logs.HEAD(record)) for offset, record in records]
    for limit in LIMITS:
        episodes = dict(shown(records, limit))
        if (cost := size([heads, episodes])) <= share:
            break
    return heads, episodes, cost
