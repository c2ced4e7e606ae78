"""Issues to resolve in real repositories, from rows that each name an image."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from rlexp.core.errors import UserError, at
from rlexp.core.files import cache_folder
from rlexp.core.sandbox import Kit, Spec
from rlexp.core.seeds import digest
from rlexp.data.rows import Hints
from rlexp.data.splits import read_split
from rlexp.integrations.harbor.env import Harbor
from rlexp.integrations.harbor.folder import Folder, find_tasks
from rlexp.integrations.swe.rows import task_files

# Its grading needs only one of its dependencies. That __init__.py would import them all.
HARNESS = Kit(
    "swebench", "python3 -m pip install --no-deps --target . swebench==5.0.2 unidiff && rm swebench/harness/__init__.py"
)


class Swe(Harbor):
    """Rows of R2E-Gym or SWE-bench, graded as their own harnesses do. Each becomes a Harbor task."""

    path: str | None = None
    """A hub id, a file of rows, or a folder with a file for each split. Harbor's task folders also work."""
    split: str = "train"
    """The split of `path`."""
    eval_split: str = "test"
    """The split of `eval_path`."""

    def _find(self, key: str, path: str | None) -> dict[str, Path]:
        if not path or (os.path.isdir(path) and any(find_tasks(Path(path)))):
            return super()._find(key, path)
        found = {}
        for place, row in read_split(path, None, self.eval_split if key == "eval_path" else self.split, Hints(())):
            with at(place):
                name, files = task_files(row)
                if name in found:
                    raise UserError(f"an earlier row is also the task {name}. Leave one of them out.")
            found[name] = _written(re.sub(r"[^\w-]", "_", name), files)
        return found

    def _may_not_work_here(self, folder: Folder) -> bool:
        """A repository's tests may need the network or root, and then fail whatever the agent did."""
        return _row_of(folder).is_file() or super()._may_not_work_here(folder)

    async def _spec(self, folder: Folder, for_verifier: bool = False) -> Spec:
        spec = await super()._spec(folder, for_verifier)
        needs_harness = _row_of(folder).is_file() and b'"eval_script"' in _row_of(folder).read_bytes()
        return replace(spec, kits=(*spec.kits, HARNESS)) if needs_harness else spec


def _row_of(folder: Folder) -> Path:
    return folder.path / "tests/row.json"


def _written(name: str, files: dict[str, str]) -> Path:
    """In the cache, under its content. It appears only when it is whole."""
    folder = cache_folder("tasks/rows") / digest(files) / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for path, content in files.items():
                (file := Path(scratch, name, path)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content.encode(errors="replace"))
            try:
                Path(scratch, name).rename(folder)
            except OSError:
                if not folder.is_dir():  # or another process has just written the same
                    raise
    return folder
