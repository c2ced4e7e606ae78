"""What a run shows in the terminal: a line a step, above a progress bar."""

import datetime
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlexp.core.errors import printable

# Off a terminal there is no bar, so a long evaluation prints a line this often.
QUIET_SECONDS = 60
MOST_PARTS = 6


def _by_source(metrics: dict[str, float], metric: str) -> dict[str, float]:
    found = (re.fullmatch(f"sources/([^/]+)/{metric}", key) for key in metrics)
    return {match[1]: metrics[match[0]] for match in found if match}


class Display:
    def __init__(self, steps: int, done: int, warming: bool = False, warmed: bool = False) -> None:
        """`warming` is for a warm start, which may end at any step, and `warmed` for the RL that follows one."""
        self._warmed = warmed
        self._steps = steps
        self._warming = warming
        self._seconds: deque[float] = deque(maxlen=20)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("ETA {task.fields[eta]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self.bar.add_task("starting", total=steps, completed=done, eta="-:--:--")

    def phase(self, name: str) -> None:
        self.bar.update(self._task, description=f"{name:<10}")

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self._seconds.append(metrics["time/step"])
        eta = datetime.timedelta(seconds=round(fmean(self._seconds) * (self._steps - step)))
        reward = f"{metrics['reward/mean']:.3f}" if "reward/mean" in metrics else "    -"
        progress = (
            f"reward {reward}  usable groups {metrics['groups/usable']:4.0%}"
            if "groups/usable" in metrics
            else f"loss {metrics.get('loss', math.nan):.3f}"
        )
        if "teacher/kl" in metrics:  # every group has signal
            progress = f"reward {reward}  KL to teacher {metrics['teacher/kl']:z.3f}"
        late = [name for name, is_late in _by_source(metrics, "late").items() if is_late]
        sources = ", ".join(f"{name} {value:.2f}" for name, value in _by_source(metrics, "reward/mean").items())
        unscored = sum(metrics.get(f"episodes/{fate}", 0) for fate in ("error", "unavailable", "too_long"))
        entropy = metrics.get("entropy/sampled")
        found = (re.fullmatch("reward/parts/([^/]+)", key) for key in metrics)
        parts = [f"{printable(match[1], keep='')} {metrics[match[0]]:.2f}" for match in found if match]
        place = f"warm start {step:>3}" if self._warming else f"step {step:>{len(str(self._steps))}}/{self._steps}"
        self._console.print(
            f"{place}  {progress}"
            + ("" if entropy is None else f"  entropy {entropy:z.2f}")
            + f"  tokens {metrics.get('tokens/mean', 0):5.1f}"
            f"  cut off {metrics['truncated']:4.0%}  {metrics['time/step']:.1f} s"
            + ("" if self._warming else f"  ETA {eta}")
            + (f"  [{', '.join(parts[:MOST_PARTS])}]" if parts else "")
            + (f"  ({sources})" if sources else "")
            + (f"  unscored {unscored:.0f}" if unscored else "")
            + (f"  without {', '.join(late)}" if late else "")
        )
        self.bar.update(self._task, completed=step, eta=eta)

    def first_evaluation(self, episodes: int) -> None:
        self._console.print(f"Sampling {episodes:,} held-out episodes before {'RL' if self._warmed else 'training'}…")

    @contextmanager
    def evaluating(self, tasks: int) -> Iterator[Callable[[], None]]:
        """A second bar. It yields what to call for each task that is done."""
        bar = self.bar.add_task("held-out", total=tasks, eta="-:--:--")
        started = said = time.monotonic()
        done = 0

        def task_done() -> None:
            nonlocal done, said
            done += 1
            now = time.monotonic()
            self.bar.update(
                bar, completed=done, eta=datetime.timedelta(seconds=round((now - started) * (tasks / done - 1)))
            )
            if self.bar.disable and now - said > QUIET_SECONDS and done < tasks:
                said = now
                self._console.print(f"evaluated {done:,} of {tasks:,} held-out tasks")

        try:
            yield task_done
        finally:
            self.bar.remove_task(bar)

    def evaluation(self, step: int, name: str, own: dict[str, float], samples: int) -> None:
        """`name` is empty for the only source."""
        when = "before the warm start" if self._warming else f"at step {step}"
        if self._warmed and not step:
            when = "after the warm start"
        self._console.print(
            f"held-out reward{name and f' of {name}'} {when}: {own['reward']:.3f} on {own['tasks']:.0f} tasks"
            + "".join(f"; {key} {value:.3f}" for key, value in own.items() if key == f"pass@{samples}" and samples > 1)
            + (f"; KL to teacher {own['teacher/kl_per_byte']:.4f} a byte" if "teacher/kl_per_byte" in own else "")
            + (f"; {own['unscored']:.0f} episodes unscored" if own["unscored"] else "")
        )
