"""What the jobs of a sweep derive together."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rlexp.config.tree import LABELS, Tree, flatten, matches
from rlexp.core import files
from rlexp.core.errors import Fault
from rlexp.core.seeds import digest
from rlexp.plan.options import RunOptions
from rlexp.plan.rules import DerivedValue
from rlexp.plan.settings import PER_COMMAND
from rlexp.runs import sweeps

LOCK_SECONDS = 60


@dataclass(frozen=True)
class Siblings:
    """The jobs of a sweep that differ only in their seed. The first to derive something decides for all."""

    # None outside a sweep.
    folder: Path | None = None

    @classmethod
    def of(cls, run: RunOptions, in_sweep: bool) -> "Siblings":
        job = Path(run.resume or run.output_dir or "").absolute()
        sweep = next((folder for folder in job.parents if (folder / sweeps.FILE).is_file()), None)
        return cls(sweep / "derived" if in_sweep and sweep else None)

    def jobs(self) -> list[Path]:
        """The folders of all the sweep's jobs."""
        return sweeps.Sweep.read(self.folder.parent).folders(self.folder.parent) if self.folder else []

    def known(self, config: Tree, stage: str) -> dict[str, DerivedValue] | None:
        if not self.folder or not (file := self._file(config, stage)).exists():
            return None
        return {key: DerivedValue(*choice) for key, choice in files.read_json(file)["choices"].items()}

    def agree(self, config: Tree, stage: str, own: dict[str, DerivedValue]) -> dict[str, DerivedValue]:
        if not self.folder or not own:
            return own
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / ".lock", timeout=LOCK_SECONDS):
                if known := self.known(config, stage):
                    return known
                files.write_json(self._file(config, stage), {"choices": own})
        except Timeout:
            raise Fault(f"Another job has held {self.folder} for {LOCK_SECONDS} s. Stop it, and resume.") from None
        return own

    def _file(self, config: Tree, stage: str) -> Path:
        assert self.folder
        own = ("seed", *PER_COMMAND, *LABELS)
        shared = sorted((key, repr(value)) for key, value in flatten(config) if not matches(key, own))
        return self.folder / f"{digest(shared)}-{stage}.json"


ALONE = Siblings()
