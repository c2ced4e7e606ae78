"""A run or a sweep, read from its folder."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.runs import sweeps
from rlexp.runs.folder import EPISODES, METRICS, read_config, read_lines
from rlexp.runs.report import sampled_page
from rlexp.runs.verdict import verdict_of

if TYPE_CHECKING:
    from pandas import DataFrame

# A notebook stores what its cells show.
SHOWN_BYTES = 1_500_000


@dataclass(frozen=True)
class Result:
    """Each property reads the folder anew, so it follows a run that is still going."""

    # None for a dry run, which has nothing to read.
    _folder: Path | None

    @classmethod
    def of(cls, folder: Path) -> "Result":
        if not any((folder / name).is_file() for name in ("summary.json", sweeps.FILE)):
            raise UserError(f"{folder} has no summary.json. Name the folder of a run or of a sweep.")
        return cls(folder.absolute())

    @property
    def folder(self) -> Path:
        if not self._folder:
            raise UserError("A dry run writes nothing. Leave out dry_run=true.")
        return self._folder

    @property
    def jobs(self) -> list["Result"]:
        """Of a sweep: those that have started."""
        if not self._is_sweep:
            return []
        folders = sweeps.Sweep.read(self.folder).folders(self.folder)
        return [Result(folder) for folder in folders if (folder / "summary.json").exists()]

    @property
    def summary(self) -> dict[str, Any]:
        """summary.json, or a sweep's results.json once it has one."""
        file = self.folder / ("results.json" if self._is_sweep else "summary.json")
        summary = files.read_json(file) if file.exists() else {}
        return summary if self._is_sweep else summary | {"verdict": verdict_of(self.folder, summary)}

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.folder)

    @property
    def metrics(self) -> "DataFrame":
        """A row for each step, and one for the evaluation before them. For `evaluate`, a row for each environment."""
        return self._frame(Result._metric_rows)

    @property
    def episodes(self) -> "DataFrame":
        """A row for each episode. `split` tells training from evaluation."""
        return self._frame(Result._episode_rows)

    @property
    def _is_sweep(self) -> bool:
        return (self.folder / sweeps.FILE).is_file()

    def _frame(self, rows: Callable[["Result"], list[dict[str, Any]]]) -> "DataFrame":
        import pandas

        found = [{"job": job.summary["name"]} | row for job in self.jobs for row in rows(job)]
        return pandas.DataFrame(found if self._is_sweep else rows(self)).drop(columns="format", errors="ignore")

    def _metric_rows(self) -> list[dict[str, Any]]:
        summary = self.summary
        if summary["command"] != "train":
            return [
                {"env": env} | {key: own[key] for key in ("tasks", "errors", "cut_off")} | _means(own["scores"])
                for env, own in summary["results"].items()
            ]
        rows = {line["step"]: line for line in read_lines(self.folder / METRICS)}
        for key, curve in summary["curves"].items():
            for step, value in curve.items():
                rows.setdefault(int(step), {"step": int(step)})[key] = value
        return [rows[step] for step in sorted(rows)]

    def _episode_rows(self) -> list[dict[str, Any]]:
        return [line for name in EPISODES.values() for line in read_lines(self.folder / name)]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"rlexp.load({str(self._folder)!r})" if self._folder else "<a dry run>"

    def _repr_html_(self) -> str | None:
        """The report, in a frame that cannot reach the notebook."""
        if not self._folder or self._is_sweep:
            return None
        page = escape(sampled_page(self.folder, SHOWN_BYTES))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:720px;border:0" srcdoc="{page}"></iframe>'


def _means(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    reward = scores.get("reward", {})
    return {name: own["mean"] for name, own in scores.items()} | {
        f"reward/{end}": reward[end] for end in ("low", "high") if reward
    }
