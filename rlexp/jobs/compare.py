"""`rlexp compare`: a table in the terminal, and a folder with the page, CSV and SVG."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from rlexp.config.build import validate
from rlexp.config.grammar import apply
from rlexp.core import files
from rlexp.core.errors import UserError, printable
from rlexp.core.options import Options
from rlexp.runs.compare.comparison import Comparison, compare_runs
from rlexp.runs.compare.figures import figures
from rlexp.runs.compare.page import as_page
from rlexp.runs.compare.reading import Axis, LoggedRun, read_runs
from rlexp.runs.compare.sheets import sheets
from rlexp.runs.compare.tables import as_text
from rlexp.runs.folder import new_path

log = logging.getLogger(__name__)
PAGE = "compare.html"
CHARTS = "chart-*.svg"


class Compare(Options):
    x: Axis = "steps"
    """What the curves run along: `steps`, `tokens` sampled in training, or `time` spent on it."""
    metric: list[str] = []
    """One or a list: eval/reward, eval/correct, eval/tokens, eval/reward/parts/NAME, pass@K, or a logged metric."""
    baseline: str | None = Field(None, min_length=1)
    """An arm's letter, a run's folder, or KEY=VALUE. By default, the first arm that finished."""
    output_dir: str | None = Field(None, min_length=1)
    """By default, a new folder under outputs/."""

    @field_validator("metric", mode="before")
    @classmethod
    def _as_list(cls, names: Any) -> Any:
        return re.findall(r"[^\s,\[\]'\"]+", names) if isinstance(names, str) else names


def compare(words: Sequence[str]) -> None:
    folders = [word for word in words if "=" not in word or os.path.exists(word)]
    options = _options([word for word in words if word not in folders])
    if not folders:
        raise UserError("Name a sweep's folder, or the folders of runs: rlexp compare outputs/A outputs/B")
    runs, others = read_runs([Path(os.path.expanduser(folder)) for folder in folders])
    if others:
        log.warning("Left out, as neither a run nor a sweep: %s", printable(", ".join(map(str, others))))
    comparison = compare_runs(_comparable(runs), options.x, options.metric, options.baseline)
    folder = Path(os.path.expanduser(options.output_dir)) if options.output_dir else new_path("compare")
    try:
        _write(folder, comparison)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from error
    print(f"{as_text(comparison)}\n\nSee {folder / PAGE}, and the CSV and SVG files beside it.")


def _comparable(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    kept = [run for run in runs if run.comparable]
    left_out = printable(", ".join(str(run.path) for run in runs if not run.comparable))
    if not kept:
        raise UserError(f"Only training tasks were sampled in {left_out}. Name folders of training or `rlexp eval`.")
    if left_out:
        log.warning("Left out, as only training tasks were sampled, with no training: %s", left_out)
    return kept


def _options(words: Sequence[str]) -> Compare:
    """Hydra's grammar would take the commas in these two for a sweep, and has no `@` in a list."""
    verbatim = [word for word in words if word.startswith(("baseline=", "metric="))]
    given = apply({}, [word for word in words if word not in verbatim])
    return validate(Compare, given | dict(word.partition("=")[::2] for word in verbatim), "")


def _write(folder: Path, comparison: Comparison) -> None:
    """An earlier comparison is replaced. No other file is."""
    contents = {PAGE: as_page(comparison, folder)} | sheets(comparison)
    for number, measure in enumerate(comparison.measures, 1):
        name = re.sub(r"[^A-Za-z0-9]+", "-", f"{measure.env or ''} {measure.metric}").strip("-")[:80]
        drawn = figures(measure, comparison, standalone=True)
        contents |= {f"chart-{number}-{name}-{kind}.svg": svg for kind, svg in drawn.items()}
    folder.mkdir(parents=True, exist_ok=True)
    charts = list(folder.glob(CHARTS))
    taken = charts + [folder / name for name in contents if (folder / name).exists()]
    if taken and not (folder / PAGE).exists():
        raise UserError(f"output_dir={folder} already holds {taken[0].name}. Choose another output_dir.")
    for chart in charts:
        chart.unlink()
    for name, text in contents.items():
        files.write_text(folder / name, text)
