"""Where rlexp keeps files, and writes that a crash cannot leave half done."""

import io
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from rlexp.core.errors import UserError

# Every stored kind carries this under `format`. Raising it needs a migration.
FORMAT = 1


def cache_folder(name: str = "") -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlexp", name).expanduser().absolute()


def write_text(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)  # on a full disk, a smaller file may still fit in its place


def write_json(file: Path, content: dict[str, Any]) -> None:
    write_text(file, json.dumps({"format": FORMAT} | content, indent=2) + "\n")


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(record | {"format": FORMAT}, ensure_ascii=False, default=str) + "\n"


def read_json(file: Path) -> dict[str, Any]:
    try:
        return checked(json.loads(file.read_text(encoding="utf-8")), file)
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read ({error}). Restore it, or start a new run.") from error


def checked(content: Any, file: Path) -> dict[str, Any]:
    """The content without its format version, if this release can read that version."""
    found = content.pop("format", None) if isinstance(content, dict) else None
    if found != FORMAT:
        raise UserError(f"{file} has format {found}, not {FORMAT}. Open it with the rlexp that wrote it.")
    return content


def link_tree(source: Path, target: Path) -> None:
    """A copy of files that never change. On one file system it takes no room."""
    same = source.stat().st_dev == next(filter(Path.exists, target.absolute().parents)).stat().st_dev
    shutil.copytree(source, target, copy_function=os.link if same else shutil.copy2, dirs_exist_ok=True)


class WriteBehind(io.BufferedWriter):
    """For a file of gigabytes that is not read soon. The disk works while it is written, and no cache fills with it."""

    PIECE = 32 << 20

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._pending = 0

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        self._pending += written
        if self._pending >= self.PIECE and sys.platform == "linux":
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # writes what is dirty, and drops the rest
            self._pending = 0
        return written


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
