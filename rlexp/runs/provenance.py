"""Which code a run used: the working directory's commit and changes, and the files that its config names."""

import logging
import subprocess
from collections.abc import Iterable
from pathlib import Path

from rlexp.core import files
from rlexp.core.secrets import redact

log = logging.getLogger(__name__)

GIT_SECONDS = 30
# A larger file is data, and git lists it as binary.
MAX_FILE = "512k"
PRIVATE = (".env", ".env.*", "*.env", "*.pem", "*.key", ".netrc", "*credentials*", "*secret*")


def _git(*arguments: str) -> str | None:
    """None outside a repository."""
    try:
        found = subprocess.run(["git", *arguments], capture_output=True, timeout=GIT_SECONDS)
    except FileNotFoundError:
        return None
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("The run lacks its git commit or diff: %s", error)
        return None
    return found.stdout.decode(errors="replace") if found.returncode == 0 else None


def store(folder: Path, named: Iterable[tuple[str, str]]) -> str | None:
    """Writes `git.diff` and copies of the named texts, which git may not know. Returns the commit."""
    texts: dict[str, str] = {}
    for name, text in named:
        texts[f"{len(texts)}-{name}" if name in texts else name] = text
    if commit := _git("rev-parse", "HEAD"):
        skipped = [f":(top,exclude,glob)**/{name}" for name in PRIVATE]
        plain = ("--no-color", "--no-ext-diff", "--no-textconv")
        diff = _git("-c", f"core.bigFileThreshold={MAX_FILE}", "diff", *plain, "HEAD", "--", ":/", *skipped)
        if diff is not None:
            texts["git.diff"] = diff
    for name, text in texts.items():
        folder.mkdir(parents=True, exist_ok=True)
        files.write_text(folder / name, redact(text))
    return commit.strip() if commit else None


def edited(before: Path, now: Path) -> list[str]:
    """The named files that differ between two stores."""
    both = [file.name for file in sorted(now.glob("*")) if file.name != "git.diff" and (before / file.name).is_file()]
    return [name for name in both if (before / name).read_bytes() != (now / name).read_bytes()]
