"""The tables and remarks that the terminal and the page both show."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len

from rlexp.core.errors import printable, shorten
from rlexp.runs.compare.arms import Arm, spelt
from rlexp.runs.compare.comparison import ArmResult, Comparison, Measure
from rlexp.runs.compare.estimates import Difference
from rlexp.runs.compare.reading import LoggedRun
from rlexp.runs.summary import LAST_STEPS

UNITS = {"steps": "step", "tokens": "tokens", "time": "seconds"}
GAIN = ("difference", "95% over tasks", "95% over seeds")
OF_TASKS = ("95% of the mean", "95% over tasks", "tasks", "unscored", "paired")
NOTHING = "-"
MOST_CONCLUSIONS = 8


@dataclass(frozen=True)
class TableRow:
    arm: Arm
    cells: list[str]
    gain: Difference | None = None


@dataclass(frozen=True)
class Table:
    title: str
    # Of the cells. The arm comes before them.
    header: list[str]
    rows: list[TableRow]


def settings(comparison: Comparison) -> list[list[str]]:
    """With a header. The longer of arms and keys runs down the page."""
    rows = [["arm", "seeds", "state", *comparison.keys]]
    for arm in comparison.arms:
        values = [spelt(arm.settings[key]) if key in arm.settings else NOTHING for key in comparison.keys]
        rows.append([arm.letter, ",".join(str(run.config["seed"]) for run in arm.runs), arm.state, *values])
    return rows if len(comparison.keys) <= len(comparison.arms) else [list(row) for row in zip(*rows, strict=True)]


def results(measure: Measure, comparison: Comparison) -> Iterator[Table]:
    unit = UNITS[comparison.axis]
    base = comparison.baseline
    header = [unit, "seeds", "mean", "95% of the mean", "seed sd", "tasks", "unscored", *GAIN, "paired"]
    # One arm has no difference from another.
    known = header if len(comparison.arms) > 1 else header[: header.index(GAIN[0])]
    kept = [place for place, name in enumerate(known) if measure.env or name not in OF_TASKS]
    # A logged metric is not missing from a run that does not train.
    shown = [result for result in measure.results if measure.env or result.arm.runs[0].trains]
    rows = []
    for result in shown:
        cells = _level_cells(result) + _gain_cells(result.gain, "baseline" if result.arm is base else NOTHING)
        rows.append(TableRow(result.arm, [cells[place] for place in kept], result.gain if measure.env else None))
    when = "at the end" if measure.metric.startswith("eval/") else f"over the last {LAST_STEPS} steps at most"
    yield Table(f"{measure.title}, {when}", [header[place] for place in kept], rows)
    base_ends = next(result.ends for result in measure.results if result.arm is base)
    uneven = [result for result in measure.results if result.gains and len({*result.ends, *base_ends} - {None}) > 1]
    if uneven:
        title = f"{measure.title}, against {base.letter} at equal {comparison.axis}"
        yield Table(title, [unit, *GAIN, "paired"], list(map(_furthest_row, uneven)))


def conclusions(comparison: Comparison) -> Iterator[str]:
    """What each held-out measure shows, in a sentence for each arm."""
    base = comparison.baseline
    for measure in (measure for measure in comparison.measures if measure.env):
        for result in sorted(measure.results, key=lambda one: one.arm is not base)[:MOST_CONCLUSIONS]:
            if result.arm is base and result.final:
                name = f"the baseline {base.name} has" if len(comparison.arms) > 1 else "the mean is"
                yield f"In {measure.title}, {name} {_figure(result.final.over_tasks.mean)}."
            elif result.gain:
                yield f"{result.arm.name} {_standing(result.gain)}."


def _standing(gain: Difference) -> str:
    found = gain.over_tasks
    by = f"{_figure(found.mean, '+')} {_interval(found.low, found.high, '+')}".removesuffix(f" {NOTHING}")
    side = "higher" if found.mean > 0 else "lower"
    if found.low is None or found.high is None or found.low <= 0 <= found.high:
        return f"cannot be told from it: {by}"
    if not gain.over_seeds:
        return f"is {side} on these seeds, by {by}, which other seeds may not bear out"
    if gain.over_seeds[0] <= 0 <= gain.over_seeds[1]:
        return f"is {side} by {by}, but that is within the luck of the seeds"
    return f"is {side} by {by}, over tasks and over seeds"


def models(comparison: Comparison) -> str:
    names = dict.fromkeys(str(run.config.get("model.name")) for arm in comparison.arms for run in arm.runs)
    return f"The {'model is' if len(names) == 1 else 'models are'} {shorten(', '.join(names), 400)}."


def advice(comparison: Comparison) -> str:
    """How to read the intervals that this comparison has."""
    fewest_seeds = [
        min(len(result.ends), len(base.ends))
        for measure in comparison.measures
        for base in measure.results
        for result in measure.results
        if base.arm is comparison.baseline and result.gain
    ]
    said = [
        "An interval over tasks is for these very models on other tasks like these: it ignores the luck of the seed."
    ]
    if any(count > 1 for count in fewest_seeds):
        said.append("One over seeds is for other seeds on these very tasks. Trust a difference when both leave out 0.")
    if 1 in fewest_seeds:
        said.append("An arm with one seed has no interval over seeds, so its difference may be luck: run more seeds.")
    if fewest_seeds:
        said.append("No interval allows for picking the best of many arms.")
    return " ".join(said)


def remarks(comparison: Comparison) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    for arm in comparison.arms:
        yield from (_trouble(run, arm) for run in arm.runs if run.status != "done")
        yield from (f"{arm.letter}: the gain of {run.path} is suspect." for run in arm.runs if run.outcome == "suspect")
        if twice := [seed for seed, count in Counter(run.config["seed"] for run in arm.runs).items() if count > 1]:
            yield f"{arm.letter} has seed {twice[0]} more than once, so its spread between seeds is too small."
    if rewards := [key for key in comparison.keys if "reward" in key.split(".")[:-1]]:
        yield f"The arms differ in {rewards[0]}, so their rewards may not measure the same thing."
    for measure in comparison.measures:
        unpaired = [r.arm.letter for r in measure.results if r.final and not r.gain and r.arm != comparison.baseline]
        if measure.env and unpaired:
            yield f"In {measure.title}, the baseline shares no scored task with {', '.join(unpaired)}."
    if any(result.interpolated for measure in comparison.measures for result in measure.results):
        yield (
            "The runs were not all evaluated at the same points. Where one was not, the difference is interpolated, "
            "not measured, and its intervals leave out the error of that."
        )
    if not any(measure.env for measure in comparison.measures):
        yield "Nothing here was measured on held-out tasks, so no difference is paired."


def as_text(comparison: Comparison) -> str:
    blocks = [_aligned("Settings that differ" if comparison.keys else "No setting differs", settings(comparison))]
    for table in (table for measure in comparison.measures for table in results(measure, comparison)):
        rows = [["arm", *table.header], *([row.arm.letter, *row.cells] for row in table.rows)]
        blocks.append(_aligned(table.title, rows))
    blocks += ["\n".join(printable(line, keep="") for line in own(comparison)) for own in (conclusions, remarks)]
    blocks.append(advice(comparison))
    return "\n\n".join(filter(None, blocks))


def _aligned(title: str, rows: list[list[str]]) -> str:
    rows = [[_middle_cut(printable(cell, keep="")) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join([printable(f"{title}:", keep=""), *("  " + "  ".join(row).rstrip() for row in padded)])


def _middle_cut(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:29]}…{text[-30:]}"


def _trouble(run: LoggedRun, arm: Arm) -> str:
    state = {"running": "is running or was killed", "no_signal": "stopped early for lack of signal"}
    state |= {"not started": "has not started", "interrupted": "was interrupted", "pruned": "was pruned"}
    where = f", at step {max(run.metrics, default=0)}" if run.trains and run.status != "not started" else ""
    reason = f" {shorten(run.reason)}" if run.reason else ""
    return f"{arm.letter}: {run.path} {state.get(run.status, run.status)}{where}.{reason}"


def _furthest_row(result: ArmResult) -> TableRow:
    x = max(result.gains)
    where = _position(x) + (" (interpolated)" if x in result.interpolated else "")
    return TableRow(result.arm, [where, *_gain_cells(result.gains[x])], result.gains[x])


def _level_cells(result: ArmResult) -> list[str]:
    ends = sorted(end for end in result.ends if end is not None)
    reached = " to ".join(dict.fromkeys(map(_position, ends[:1] + ends[-1:]))) or NOTHING
    count = len(result.arm.runs)
    seeds = str(count) if len(result.ends) == count else f"{len(result.ends)} of {count}"
    if not result.final:
        return [reached, seeds, NOTHING, NOTHING, NOTHING, "0", str(result.unscored)]
    found = result.final.over_tasks
    figures = [_figure(found.mean), _interval(found.low, found.high), _figure(result.final.seed_sd)]
    return [reached, seeds, *figures, str(found.tasks), str(result.unscored)]


def _gain_cells(gain: Difference | None, instead: str = NOTHING) -> list[str]:
    if not gain:
        return [instead, "", "", ""]
    found = gain.over_tasks
    (low, high) = gain.over_seeds or (None, None)
    return [
        _figure(found.mean, "+"),
        _interval(found.low, found.high, "+"),
        _interval(low, high, "+"),
        str(found.tasks),
    ]


def _interval(low: float | None, high: float | None, sign: str = "") -> str:
    return NOTHING if low is None else f"[{_figure(low, sign)}, {_figure(high, sign)}]"


def _figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return NOTHING
    form = ".1f" if abs(value) >= 100 else ".1e" if 1e-12 < abs(value) < 5e-4 else ".3f"
    return f"{value:{sign}z{form}}"


def _position(x: float) -> str:
    if x >= 1e5:
        return f"{x / 1e6:,.2f}M"
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"
