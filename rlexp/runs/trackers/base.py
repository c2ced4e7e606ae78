"""What every tracker is told, and what it must do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlexp.core import files
from rlexp.runs.verdict.wording import as_text


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A run or a sweep. Its id is ours, so a tracker finds it again however an earlier process ended."""

    id: str
    name: str
    folder: Path
    config: dict[str, Any]
    # The SQLite file that MLflow uses unless MLFLOW_TRACKING_URI is set.
    store: Path
    sweep: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    # Where a resumed run takes up.
    step: int = 0
    # The metrics of a resumed run so far, by step. A tracker may have missed some. None for a new run.
    history: Sequence[tuple[int, dict[str, float]]] | None = None

    def verdict(self) -> dict[str, Any]:
        """As it now stands. Its `text` quotes no reply, as trackers render Markdown."""
        file = self.folder / "summary.json"
        if not (verdict := file.exists() and files.read_json(file).get("verdict")):
            return {}
        figures = {"change": verdict["change"]} | dict(zip(("low", "high"), verdict["interval"] or (), strict=False))
        found = {name: value for name, value in (figures | verdict.get("parts", {})).items() if value is not None}
        return found | {"outcome": verdict["outcome"], "text": as_text(verdict, quote=False)}


@dataclass(frozen=True)
class Point:
    step: int
    metrics: dict[str, float]
    time: float


class Tracker:
    """After any method raises, it is called again later."""

    label = ""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @classmethod
    def check(cls) -> None:
        """Raises `UserError` if this tracker can never work here."""

    def open(self) -> None:
        raise NotImplementedError

    def log(self, point: Point) -> None:
        raise NotImplementedError

    def close(self, status: str) -> None:
        raise NotImplementedError
