"""Finds Lean, and compiles our worker with it."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from rlexp.core.errors import UserError, shorten
from rlexp.core.files import cache_folder
from rlexp.runtime.programs import ProgramFailed, run

# Where `rlexp install lean` installs.
INSTALLED = cache_folder("lean/bin")
TESTED = "4.33"
SECONDS = 300
# Its kernel was the first to reject the crafted inductive types that prove False (#14582, #14806 and #14807).
SOUND_INDUCTIVES = (4, 33, 1)
# Before it, a reference count could be made to overflow, which takes 18 GB (#14838 and #15241).
SOUND_COUNTS = (4, 34, 1)


@dataclass(frozen=True)
class Toolchain:
    sysroot: Path
    # Compiled modules beyond Lean's own, such as Mathlib.
    libraries: tuple[Path, ...] = ()

    @property
    def lean(self) -> str:
        return str(self.sysroot / "bin/lean")

    @cached_property
    def version(self) -> tuple[int, ...]:
        """A prerelease counts as the release before its own, whose patches it may lack."""
        found = re.search(r"version (\d+)\.(\d+)\.(\d+)(-?)", _run([self.lean, "--version"], None))
        if not found:
            raise UserError(
                f"{self.lean} --version names no version. Reinstall Lean, for example with `rlexp install lean`."
            )
        major, minor, patch = map(int, found.groups()[:3])
        return (major, minor - 1, 0) if found[4] and not patch else (major, minor, patch)

    def libraries_mb(self, imports: tuple[str, ...]) -> int:
        """The most that compiled modules take in a worker.

        The worker has Lean's own modules mapped. A task that imports them too gets a second copy.
        """
        own = _modules_mb(self.sysroot / "lib/lean")
        others = sum(_modules_mb(folder) for folder in self.libraries if not folder.is_relative_to(self.sysroot))
        return 2 * own + others if imports else own


@cache
def _modules_mb(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if {".olean", ".ir"} & set(file.suffixes)) >> 20


def find_programs(name: str) -> list[str]:
    places = [str(INSTALLED), *os.environ.get("PATH", "").split(os.pathsep), str(Path("~/.elan/bin").expanduser())]
    return list(dict.fromkeys(found for place in places if place and (found := shutil.which(name, path=place))))


def find_toolchain(project: Path | None) -> Toolchain:
    """The project's, or else the newest that is installed."""
    if project and not any((project / name).is_file() for name in ("lakefile.lean", "lakefile.toml")):
        raise UserError(f"env.project={project} has no lakefile. Name the root folder of a built Lake project.")
    programs = find_programs("lake" if project else "lean")
    if not programs:
        raise UserError(
            "env=lean needs Lean 4, which is not installed. Run `rlexp install lean`, or install it with elan."
        )
    if not project:
        return _newest(programs)
    # A project pins its own version of Lean, which elan's `lake` honours.
    variables = _run([shutil.which("lake") or programs[0], "env"], project)
    found = dict(line.partition("=")[::2] for line in variables.splitlines())
    libraries = [(project / entry).resolve() for entry in found["LEAN_PATH"].split(os.pathsep) if entry]
    return Toolchain(Path(found["LEAN_SYSROOT"]).resolve(), tuple(path for path in libraries if path.is_dir()))


def _newest(programs: list[str]) -> Toolchain:
    working = []
    for program in programs:
        with suppress(UserError):  # an elan with no default toolchain has a `lean` that does not run
            working.append(_toolchain_of(program))
    return max(working, key=lambda toolchain: toolchain.version) if working else _toolchain_of(programs[0])


def _toolchain_of(program: str) -> Toolchain:
    return Toolchain(Path(_run([program, "--print-prefix"], None).strip()).resolve())


def compile_worker(toolchain: Toolchain, folder: Path) -> Path:
    """Compiled once, a worker restarts in a fraction of the time. Returns the file to run."""
    shutil.copy(Path(__file__).with_name("Worker.lean"), folder / "RlexpWorker.lean")
    try:
        _run([toolchain.lean, "RlexpWorker.lean", "-o", "RlexpWorker.olean"], folder)
    except UserError as error:
        raise UserError(
            f"{error}\nrlexp is tested with Lean {TESTED}. Take this one off the PATH, or pin one with env.project."
        ) from error
    (folder / "Main.lean").write_text("import RlexpWorker\n")
    for path in (folder, *folder.iterdir()):  # the sandbox may run as another user
        path.chmod(0o755)
    return folder / "Main.lean"


def _run(argv: list[str], folder: Path | None) -> str:
    try:
        return run(argv, SECONDS, cwd=folder)
    except ProgramFailed as failure:
        fix = "" if failure.status else ". Reinstall Lean, for example with `rlexp install lean`."
        raise UserError(shorten(str(failure), 600) + fix) from None
