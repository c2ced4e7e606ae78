"""compare.html, which has no script."""

import os
import re
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from urllib.parse import quote

from rlexp.core.errors import counted, printable
from rlexp.runs.charts import colour
from rlexp.runs.compare import tables
from rlexp.runs.compare.arms import Arm
from rlexp.runs.compare.comparison import Comparison, Measure
from rlexp.runs.compare.figures import NARROW, WIDE, figures
from rlexp.runs.compare.reading import LoggedRun
from rlexp.runs.compare.tables import Table, TableRow
from rlexp.runs.report.page import page

STYLE = """
body { max-width: 104rem }
.card, .charts { margin-bottom: .8rem }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(34rem, 100%), 1fr)) }
.charts .card { margin: 0 }
.figures th, .figures td { padding-inline: .45rem }
.figures td { white-space: nowrap; vertical-align: middle }
.figures td:first-child { white-space: normal; min-width: 11rem }
.plain { width: auto; min-width: 50% }
.key { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .5em }
.interval { display: block }
.remarks { margin: 0; padding-left: 1.1rem; overflow-wrap: anywhere }
p { max-width: 62rem; margin: .4rem 0 .8rem; overflow-wrap: anywhere }
#result { margin-top: .8rem }
#result p { margin: 0 }
.narrow { display: none }
@media (max-width: 42rem) {
  body { padding-inline: .6rem }
  .charts .card { padding: .3rem }
  .wide { display: none }
  .narrow { display: block; max-width: 28rem }
}
"""


def as_page(comparison: Comparison, folder: Path) -> str:
    """`folder` is where it will be, for its links."""
    runs = [(arm, run) for arm in comparison.arms for run in arm.runs]
    title = f"{counted(len(runs), 'run')} in {counted(len(comparison.arms), 'arm')}"
    remarks = "".join(f"<li>{_text(remark)}</li>" for remark in tables.remarks(comparison))
    listed = [
        _row("td", [_link(run, folder), *map(_text, (arm.name, str(run.config["seed"]), run.status, run.outcome))])
        for arm, run in runs
    ]
    said = " ".join(map(_text, tables.conclusions(comparison)))
    held_out = [measure for measure in comparison.measures if measure.env]
    logged = [measure for measure in comparison.measures if not measure.env]
    body = [
        f"<h1>{title}</h1>",
        f"<div class=card id=result><p>{said}</p></div>" if said else "",
        f"<p class=muted>{_text(tables.models(comparison))} The baseline is {_text(comparison.baseline.name)}. "
        f"{tables.advice(comparison)}</p>",
        f'<div class="card warn"><ul class=remarks>{remarks}</ul></div>' if remarks else "",
        f"<h2>{'Settings that differ' if comparison.keys else 'No setting differs'}</h2>",
        _plain(tables.settings(comparison)),
        *(_results([measure], comparison) + _charts([measure], comparison) for measure in held_out),
        f"<h2>Training</h2>{_charts(logged, comparison)}{_results(logged, comparison)}" if logged else "",
        "<h2>Runs</h2><div class=card><table class=plain>",
        _row("th", ["folder", "arm", "seed", "status", "verdict"]) + "".join(listed) + "</table></div>",
    ]
    return page(f"rlexp compare: {title}", "\n".join(body), style=STYLE)


def _link(run: LoggedRun, folder: Path) -> str:
    if not (report := run.path.resolve() / "report.html").exists():
        return _text(str(run.path))
    return f'<a href="./{quote(os.fsencode(os.path.relpath(report, folder.resolve())))}">{_text(str(run.path))}</a>'


def _charts(measures: list[Measure], comparison: Comparison) -> str:
    """Each is drawn twice, as a chart's text shrinks with it."""
    drawn = (
        f"<div class=wide>{wide}</div><div class=narrow>{narrow}</div>"
        for one in measures
        for wide, narrow in zip(*(figures(one, comparison, width).values() for width in (WIDE, NARROW)), strict=True)
    )
    return f"<div class=charts>{''.join(f'<div class=card>{svg}</div>' for svg in drawn)}</div>"


def _results(measures: list[Measure], comparison: Comparison) -> str:
    return "".join(part for one in measures for table in tables.results(one, comparison) for part in _table(table))


def _table(table: Table) -> Iterator[str]:
    gains = [row.gain.over_tasks for row in table.rows if row.gain]
    reach = max((abs(end) for gain in gains for end in (gain.mean, gain.low, gain.high) if end), default=1)
    yield f'<h2>{_text(table.title)}</h2><div class=card><table class="figures">'
    yield _row("th", map(_text, ["arm", *table.header, *([""] if gains else [])]))
    for row in table.rows:
        yield _row("td", [_arm(row.arm), *map(_text, row.cells), *([_interval(row, reach)] if gains else [])])
    yield "</table></div>"


def _interval(row: TableRow, reach: float) -> str:
    """The difference and its interval over tasks, about a line at 0."""
    if not row.gain:
        return ""
    found = row.gain.over_tasks
    shade = colour(row.arm.number)
    low, mean, high = (60 + 55 * (found.mean if x is None else x) / reach for x in (found.low, found.mean, found.high))
    return (
        '<svg class="interval" width="120" height="20" aria-hidden="true">'
        '<path d="M60 0V20" stroke="currentColor" opacity=".45"/>'
        f'<path d="M{low:.1f} 10H{high:.1f}" stroke="{shade}" stroke-width="2"/>'
        f'<circle cx="{mean:.1f}" cy="10" r="3.5" fill="{shade}"/></svg>'
    )


def _plain(rows: list[list[str]]) -> str:
    lines = (_row("td" if place else "th", map(_text, row)) for place, row in enumerate(rows))
    return f"<div class=card><table class=plain>{''.join(lines)}</table></div>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _arm(arm: Arm) -> str:
    return f'<span class=key style="background:{colour(arm.number)}"></span>{_text(arm.name)}'


def _text(text: str) -> str:
    """A long path or list may wrap at its separators, so that no word has to."""
    return re.sub(r"/|,(?=[^\d ])", r"\g<0><wbr>", escape(printable(text, keep="")))
