"""Finds Lean, and compiles our worker with it."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from rlexp.core.errors import UserError, shorten
from rlexp.core.files import cache_folder
from rlexp.core.seeds import digest
from rlexp.runtime.programs import ProgramFailed, run

# Where `rlexp install lean` installs.
INSTALLED = cache_folder("lean/bin")
MATHLIB = cache_folder("mathlib")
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
    # The folders that a project's modules are named from.
    sources: tuple[Path, ...] = ()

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

    @property
    def own_mb(self) -> int:
        """Of Lean's compiled modules."""
        return _modules_mb(self.sysroot / "lib/lean")

    @property
    def libraries_mb(self) -> int:
        return sum(_modules_mb(folder) for folder in self.libraries if not folder.is_relative_to(self.sysroot))


@cache
def _modules_mb(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if {".olean", ".ir"} & set(file.suffixes)) >> 20


def find_programs(name: str) -> list[str]:
    places = [str(INSTALLED), *os.environ.get("PATH", "").split(os.pathsep), str(Path("~/.elan/bin").expanduser())]
    return list(dict.fromkeys(found for place in places if place and (found := shutil.which(name, path=place))))


def find_toolchain(project: Path | None) -> Toolchain:
    """The project's, or else the newest that is installed."""
    if project and not any((project / name).is_file() for name in ("lakefile.lean", "lakefile.toml")):
        if project == MATHLIB:
            raise UserError("Mathlib is not installed. Run `rlexp install mathlib`, or set env.project to your own.")
        raise UserError(f"env.project={project} has no lakefile. Name the root folder of a built Lake project.")
    programs = find_programs("lake" if project else "lean")
    if not programs:
        raise UserError(
            "env=lean needs Lean 4, which is not installed. Run `rlexp install lean`, or install it with elan."
        )
    if not project:
        return _newest(programs)
    # A project pins its own version of Lean, which elan's `lake` honours.
    variables = _run(
        [next((path for path in programs if not path.startswith(str(INSTALLED))), programs[0]), "env"], project
    )
    found = dict(line.partition("=")[::2] for line in variables.splitlines())

    def folders(variable: str) -> tuple[Path, ...]:
        named = [(project / entry).resolve() for entry in found[variable].split(os.pathsep) if entry]
        return tuple(path for path in named if path.is_dir())

    return Toolchain(Path(found["LEAN_SYSROOT"]).resolve(), folders("LEAN_PATH"), folders("LEAN_SRC_PATH"))


def _newest(programs: list[str]) -> Toolchain:
    working = []
    for program in programs:
        with suppress(UserError):  # an elan with no default toolchain has a `lean` that does not run
            working.append(_toolchain_of(program))
    return max(working, key=lambda toolchain: toolchain.version) if working else _toolchain_of(programs[0])


def _toolchain_of(program: str) -> Toolchain:
    return Toolchain(Path(_run([program, "--print-prefix"], None).strip()).resolve())


def compile_worker(toolchain: Toolchain) -> Path:
    """As a program, once for each Lean.

    A module can be mapped at only one address. Under `lean --run` the worker's own imports take those, so each
    process would copy what a task imports, and none would share it.
    """
    source = Path(__file__).with_name("Worker.lean")
    name = digest(source.read_text("utf-8"), toolchain.lean, _run([toolchain.lean, "--version"], None))
    program = cache_folder("lean-workers") / name
    if program.exists():
        return program
    program.parent.mkdir(parents=True, exist_ok=True)
    shared = toolchain.sysroot / "lib/lean"
    link = [str(toolchain.sysroot / "bin/leanc"), "-O1", "Worker.c", "-o", "worker", f"-Wl,-rpath,{shared}"]
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        shutil.copy(source, folder)
        try:
            _run([toolchain.lean, source.name, "-c", "Worker.c"], Path(folder))
            _run([*link, f"-L{shared}", "-lleanshared"], Path(folder), with_own_programs(toolchain.sysroot / "bin"))
        except UserError as error:
            raise UserError(
                f"{error}\nrlexp is tested with Lean {TESTED}. Take this one off the PATH, or check proofs of another "
                "version through env.server."
            ) from error
        Path(folder, "worker").chmod(0o755)  # the sandbox may run as another user
        return Path(folder, "worker").rename(program)


def with_own_programs(folder: Path) -> dict[str, str]:
    """conda's Lean finds its C compiler on the PATH."""
    return os.environ | {"PATH": os.pathsep.join([str(folder), *os.get_exec_path()])}


def _run(argv: list[str], folder: Path | None, env: dict[str, str] | None = None) -> str:
    try:
        return run(argv, SECONDS, cwd=folder, env=env)
    except ProgramFailed as failure:
        fix = "" if failure.status else ". Reinstall Lean, for example with `rlexp install lean`."
        raise UserError(shorten(str(failure), 600) + fix) from None
