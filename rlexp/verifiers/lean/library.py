"""The theorems of a built Lake project, each with what comes before it in its file."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from rlexp.core.errors import UserError
from rlexp.verifiers.lean.source import NAME, Module, Theorem, blanked
from rlexp.verifiers.lean.toolchain import Toolchain, find_toolchain

_IMPORTS = re.compile(r"(?:\s*(?:module\b|prelude\b|(?:public\s+)?(?:meta\s+)?import\s+(?:all\s+)?\S+))*")
_DECLARATION = re.compile(
    r"\s*(?:@\[(?:[^][]|\[[^]]*\])*\]\s*)?"
    rf"((?:(?:public|private|protected|nonrec)\s+)*(?:theorem|lemma)\s+{NAME})"
)
# Commands such as `open Nat in`, which belong to the next one.
_PREFIX = re.compile(r"(?:^[a-z].*(?:\n[ \t]+\S.*)*\bin\s*\n)*\s*\Z", re.MULTILINE)
_MARK = re.compile(r"[][(){}⟨⟩⦃⦄]|:=|(?<![\w.'])(?:(?:let|have)I?|match|where)(?![\w.'])|\n\s*\|\s")
_UNPROVED = re.compile(r"\b(?:sorry(?:Ax)?|admit|native(?:_decide)?|bv_decide)\b")
_AXIOM = re.compile(r"^[ \t]*(?:\w+ )?axiom\b", re.MULTILINE)


class Place(NamedTuple):
    """Offsets in a file. A docstring and attributes lie between `prefix_end` and `statement`."""

    start: int
    prefix_end: int
    statement: int
    proof: int
    end: int
    # As it is written, and with its namespace.
    name: str
    full_name: str


@dataclass(frozen=True)
class SourceFile:
    # Within the project.
    path: str
    module: Module
    # The project's options, as commands.
    options: str
    # After the imports.
    text: str
    places: list[Place]

    def theorem(self, number: int) -> Theorem:
        place = self.places[number]
        prefix = blanked(self.text[place.start : place.prefix_end]).lstrip()
        statement = prefix + self.text[place.statement : place.proof].rstrip()
        cuts = tuple(len(self.options) + earlier.start for earlier in self.places[:number])
        return Theorem(place.name, statement, self.options + self.text[: place.start], self.module, cuts)

    def proof(self, number: int) -> str:
        """As a reply to a prompt that ends in `by`."""
        place = self.places[number]
        proof = self.text[place.proof : place.end].removeprefix(":=").lstrip(" ")
        return re.sub(r"\Aby(?:\n| (?=.*\Z))", "", proof) if "termination_by" not in proof else proof


def read_library(project: Path, patterns: Sequence[str]) -> list[SourceFile]:
    """The files that have theorems. Lake's index of each says where its declarations lie."""
    toolchain = find_toolchain(project)
    roots = toolchain.sources
    is_proved = _proved(toolchain)
    project = project.resolve()
    built = project / ".lake/build/lib/lean"
    files = []
    for index in sorted(built.rglob("*.ilean")):
        name = index.relative_to(built)
        for source in (root / name.with_suffix(".lean") for root in roots if root.is_relative_to(project)):
            path = str(source.relative_to(project))
            if source.is_file() and any(fnmatchcase(path, pattern) for pattern in patterns or ["*"]):
                setup = project / ".lake/build/ir" / name.with_suffix(".setup.json")
                files.append(_read(source, path, index, setup, is_proved))
                break
    if not any(file.places for file in files):
        among = f" in env.files={list(patterns)}" if patterns else ""
        raise UserError(f"env.project={project} has no built theorem{among}. Run `lake build` there, or set env.path.")
    return [file for file in files if file.places]


def _proved(toolchain: Toolchain) -> Callable[[str], bool]:
    """Whether a module and all that it imports are free of axioms, and of the `sorry` that Lake's log reports."""

    def find(folders: Sequence[Path], module: str, suffix: str) -> str:
        files = (folder / (module.replace(".", "/") + suffix) for folder in folders)
        own = (file for file in files if file.is_file() and not file.is_relative_to(toolchain.sysroot))
        return next((file.read_text("utf-8", "replace") for file in own), "")

    @cache
    def imports_of(module: str) -> set[str] | None:
        """None if the module itself is not."""
        bare = blanked(find(toolchain.sources, module, ".lean"))
        if _AXIOM.search(bare) or "declaration uses" in find(toolchain.libraries, module, ".trace"):
            return None
        return set(re.findall(r"import\s+(?:all\s+)?(\S+)", next(_IMPORTS.finditer(bare))[0]))

    proved: set[str] = set()

    def is_proved(module: str) -> bool:
        reached = {module}
        waiting = [module]
        while waiting:  # Mathlib's imports are too deep for recursion
            if (imports := imports_of(waiting.pop())) is None:
                return False
            waiting += imports - proved - reached
            reached |= imports - proved
        proved.update(reached)
        return True

    return is_proved


def _read(source: Path, path: str, index: Path, setup: Path, is_proved: Callable[[str], bool]) -> SourceFile:
    try:
        text = source.read_text("utf-8")
        ranges = json.loads(index.read_bytes())["decls"]
        given = json.loads(setup.read_bytes())
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"What Lake built of {source} cannot be read: {error!r}. Build it with Lean 4.33.") from None
    bare = blanked(text)
    body = next(_IMPORTS.finditer(bare)).end()
    lines = [start - body for start in accumulate((len(line) + 1 for line in text.split("\n")), initial=0)]
    places = set()
    for name, (first, column, last, _, named, *_) in ranges.items():
        is_within = last + 1 < len(lines)
        found = is_within and not column and _place(bare[body:], lines[first], lines[last + 1] - 1, name)
        word = found and found.name.rpartition(".")[2].strip("«»")
        if not is_within or (word and word not in text[body + lines[named] : body + lines[named + 1]]):
            raise UserError(f"{source} has changed since it was built, at {name}. Run `lake build` there.")
        if found:
            places.add(found)
    skip_proofs = bool(places) and not _UNPROVED.search(bare) and is_proved(given["name"])
    module = Module(bare[:body], given["name"], given.get("package", ""), skip_proofs)
    return SourceFile(path, module, "".join(_commands(given.get("options", {}))), text[body:], sorted(places))


def _commands(options: dict[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if not name.startswith(("weak.", "linter.", "warningAsError")):  # they say nothing of what is true
            yield f"set_option {name} {json.dumps(value)}\n"


def _place(bare: str, start: int, end: int, name: str) -> Place | None:
    """None for another kind of declaration, and for a theorem of a `mutual` block, which cannot stand alone."""
    found = _DECLARATION.match(bare, start, end)
    if not found or bare.rfind("\nmutual", 0, start) > bare.rfind("\nend", 0, start):
        return None
    prefix = next(_PREFIX.finditer(bare, max(0, start - 1000), start))
    first = prefix.start() if prefix[0].strip() else start
    proof = _proof_start(bare, found.end(), end)
    return Place(first, start, found.start(1), proof, end, found[2], name) if proof else None


def _proof_start(bare: str, start: int, end: int) -> int | None:
    """The first `:=`, `where` or case that is no part of the statement."""
    depth = 0
    bindings = 0
    has_match = False
    for found in _MARK.finditer(bare, start, end):
        mark = found[0]
        if mark in "([{⟨⦃":
            depth += 1
        elif mark in ")]}⟩⦄":
            depth -= 1
        elif depth:
            continue
        elif mark == "match":
            has_match = True
        elif mark.startswith(("let", "have")):
            bindings += 1
        elif mark == ":=" and bindings:
            bindings -= 1
        elif not (has_match and "|" in mark):
            return found.start()
    return None
