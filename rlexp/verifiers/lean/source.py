"""Text work: a task's theorem, and the Lean files that a response may mean. No verdict depends on it."""

import re
import textwrap
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

from rlexp.core.errors import UserError, shorten

NAME = r"((?:«[^»]{0,200}»|[^\s:({\[⦃.]|\.(?!\{))+)"
_THEOREM = re.compile(rf"(?:^|\s)(?:theorem|lemma)\s+{NAME}")
_EXAMPLE = re.compile(r"^([ \t]*)example\b", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*(?:(?:public |meta )*import[ \t]+(\S+).*|module[ \t]*$)\n?", re.MULTILINE)
# Only Mathlib has the word.
_LEMMA = re.compile(r"^([ \t]*(?:@\[[^]\n]{0,200}\][ \t]*)?(?:private |protected )?)lemma\b", re.MULTILINE)
_COMMAND = re.compile(r"^(?<!\]\n)(?=[a-z@#])(?!termination_by|decreasing_by|deriving|where)", re.MULTILINE)
# To repeat one of these is harmless, and the header's may have ended with its section.
_SCOPED = ("open", "set_option", "variable")
_COMMENT = re.compile(r"/-.*?(?:-/|\Z)|--[^\n]*", re.DOTALL)
_FENCE = re.compile(r"```(?:[ \t]*+([\w+-]*+)[ \t]*\n)?(.*?)(?:```|\Z)", re.DOTALL)
# Ways into Lean's evaluator: commands, attributes, metaprograms, unsafe terms and tactic options.
_RUNS_CODE = re.compile(
    r"#[a-z]|@\[|«|run_|elab|macro|syntax|simproc|attribute|unsafe|native|bv_|eval|initialize|deriving|include_"
    r"|reduce(Bool|Nat)|\b(IO|Lean)\b|\(\s*+[\w.]*+\s*(:=|/-|--)|set_option(?!\s+max(Heartbeats|RecDepth)\s)"
)
UNNAMED = "rlexp_goal"


@dataclass(frozen=True)
class Module:
    """What a worker starts with. Tasks that agree in it share their workers."""

    imports: str = ""
    name: str = "Task"
    package: str = ""
    # Lake has checked the file, so the proofs in a header need not be checked again.
    skip_proofs: bool = False


@dataclass(frozen=True)
class Theorem:
    name: str
    # Without the `:=`.
    statement: str
    # Without its imports.
    header: str = field(default="", repr=False)
    module: Module = Module()
    # Places between the header's commands, from which a worker can go on with a longer header.
    cuts: tuple[int, ...] = field(default=(), repr=False)

    @property
    def parts(self) -> list[str]:
        parts = [self.header[start:end] for start, end in pairwise((0, *self.cuts, len(self.header)))]
        return parts if blanked(parts[0]).strip() else parts[1:]  # Lean refuses a text with no command

    @classmethod
    def parse(cls, statement: str, header: str = "") -> Self:
        statement = re.sub(r":=\s*(by\s*)?(sorry)?$", "", statement.strip()).rstrip()
        statement, name = _named(statement, UNNAMED)
        if not name:
            raise UserError(f"the statement {shorten(statement, 60)!r} has no name. Start it with `theorem NAME`.")
        imports = "".join(f"import {name}\n" for name in _IMPORT.findall(header) if name)
        return cls(name, statement, _IMPORT.sub("", header).strip(), Module(imports))


class Refused(Exception):
    """The proof is wrong, or it used up a limit."""


@dataclass(frozen=True)
class Attempt:
    """The code in a response, the files that it may stand for, and the theorem to look for in them."""

    code: str
    sources: tuple[str, ...]
    name: str

    @property
    def may_run_code(self) -> bool:
        """Errs toward yes: that costs only a fresh worker."""
        return _RUNS_CODE.search(self.code) is not None


def read_response(response: str, theorem: Theorem) -> Attempt:
    code = _code(response.replace("\r\n", "\n").rpartition("</think>")[2]).rstrip()
    whole, name = _named(_IMPORT.sub("", code), theorem.name)
    if name:
        return Attempt(code, (_LEMMA.sub(r"\1theorem", _without_header(whole, theorem.header)),), name)
    if re.match(r"\s*(\||where\b)", code):
        return Attempt(code, (f"{theorem.statement}\n{code}",), theorem.name)
    code = re.sub(r"^\s*:=", "", code)
    start = f"{theorem.statement} := "
    if re.match(r"\s*by\b", code):
        by, _, tactics = code.lstrip().partition("\n")
        sources = [start + code, f"{start}{by}\n{_block(tactics)}"]
    else:
        first, _, rest = code.strip().partition("\n")  # a reply often loses only its first line's indent
        sources = [f"{start}by\n{_block(code)}", start + code, f"{start}by\n  {first}\n{_block(rest)}"]
        sources.append(f"{start}\n{_block(code)}")
    return Attempt(code, tuple(dict.fromkeys(source.rstrip() for source in sources)), theorem.name)


def _without_header(code: str, header: str) -> str:
    """A whole file starts by repeating the header, or the end of it that a prompt shows."""
    known = " ".join(["", *blanked(header).split(), ""])
    bare = blanked(code)
    kept = ""
    for start, end in pairwise((0, *(found.start() for found in _COMMAND.finditer(bare)), len(code))):
        words = bare[start:end].split()
        if words and words[0] in _SCOPED:
            kept += bare[start:end]
        elif words and " ".join(["", *words, ""]) not in known:
            return kept + code[start:]
    return kept


def blanked(code: str) -> str:
    """With spaces for its comments, so that all else keeps its place."""
    return _COMMENT.sub(lambda found: re.sub(".", " ", found[0]), code)


def _code(response: str) -> str:
    """The last Lean block, else the last fenced block, else the whole response."""
    before, *after = response.split("```")
    if len(after) == 1 and before.strip() and not before.rstrip().endswith(":") and not after[0][:1].isalpha():
        return before  # the prompt opened the block that this closes
    blocks = [(language.lower(), code) for language, code in _FENCE.findall(response) if code.strip()]
    lean = [code for language, code in blocks if language.startswith("lean")]
    if blocks:
        return lean[-1] if lean else blocks[-1][1]
    inline = re.fullmatch(r"\s*`([^`]+)`\s*", response)
    return inline[1] if inline else response


def _named(code: str, wanted: str) -> tuple[str, str | None]:
    """The code with its `example` named, and which of its theorems is meant: `wanted`, or else the last."""
    names = _THEOREM.findall(blanked(code))
    if wanted in names:
        return code, wanted
    if examples := list(_EXAMPLE.finditer(code)):
        last = examples[-1]
        return f"{code[: last.start()]}{last[1]}theorem {wanted}{code[last.end() :]}", wanted
    return code, names[-1] if names else None


def _block(tactics: str) -> str:
    return textwrap.indent(textwrap.dedent(tactics), "  ")
