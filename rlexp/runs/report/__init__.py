"""A run's curves and rollouts on one page: as report.html with a sample of them, or live with all."""

from pathlib import Path
from typing import Any

from rlexp.core import files
from rlexp.runs.report.header import identity, status, title
from rlexp.runs.report.overview import parts
from rlexp.runs.report.page import asset, page
from rlexp.runs.report.sample import sample

MOST_BYTES = 9_500_000
SCRIPTS = ("sources.js", "rollouts.js", "report.js")


def write_report(run: Path) -> None:
    files.write_text(run / "report.html", sampled_page(run, MOST_BYTES))


def sampled_page(run: Path, most_bytes: int) -> str:
    data = {"overview": parts(run) | {"status": status(run)}}
    room = most_bytes - len(report_page(run, data).encode(errors="replace"))
    return report_page(run, data | sample(run, room))


def report_page(run: Path, data: dict[str, Any] | None = None) -> str:
    """Without data, it asks the server that it came from."""
    script = "\n".join(['"use strict";', *map(asset, SCRIPTS)])
    name = title(run)
    body = asset("report.html").replace("IDENTITY", identity(run))
    style = asset("report.css")
    return page(name, body, style=style, script=script, data=data, live=data is None)
