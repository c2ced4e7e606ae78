import math
import random
import textwrap
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlexp.core.components import Resources
from rlexp.core.errors import UserError, shorten
from rlexp.core.lazy import Lazy, joined
from rlexp.core.options import Processes
from rlexp.core.records import Columns, Episode, Score, Split, Step, Task
from rlexp.core.seeds import derive_seed, digest
from rlexp.data.fields import fill, optional_text, split_of, text, unpacked
from rlexp.envs.examples import with_examples
from rlexp.envs.sourced import Sourced
from rlexp.envs.theorems import DEFAULT_FAMILIES, FAMILIES, Family
from rlexp.verifiers.lean.checker import LeanChecker
from rlexp.verifiers.lean.kimina import KiminaChecker
from rlexp.verifiers.lean.library import SourceFile, read_library
from rlexp.verifiers.lean.source import Refused, Theorem, read_response
from rlexp.verifiers.lean.toolchain import MATHLIB, find_toolchain

Checker = LeanChecker | KiminaChecker
MAX_RESPONSE_CHARS = 200_000
# Of each family and level. Equal counts keep any one tactic's share of the tasks known.
GENERATED: dict[Split, int] = {"train": 40, "eval": 10}
PROOFS = ("proof", "proofs")
REPAIR = "Lean rejects that proof:\n\n{error}\n\nReply with the corrected proof only."


async def grade(checker: Checker, theorem: Theorem, response: str) -> Score:
    if len(response) > MAX_RESPONSE_CHARS:
        return Score(value=0.0, correct=False, reason=f"longer than {MAX_RESPONSE_CHARS:,} characters")
    attempt = read_response(response, theorem)
    try:
        await checker.check(theorem, attempt)
    except Refused as refusal:
        return Score(value=0.0, correct=False, extracted=attempt.code, reason=shorten(str(refusal), 1000))
    return Score(value=1.0, correct=True, extracted=attempt.code, reason="the kernel accepts the proof")


class Repairs:
    """One episode's attempts at a theorem. None is checked twice."""

    def __init__(self, checker: Checker, theorem: Theorem, left: int) -> None:
        self._checker = checker
        self._theorem = theorem
        self._left = left
        self._scores: dict[str, Score] = {}

    async def score(self, response: str) -> Score:
        if (key := response.strip()) not in self._scores:
            self._scores[key] = await grade(self._checker, self._theorem, response)
        return self._scores[key]

    async def step(self, response: str) -> Step:
        """The reward is the verifier's, for the last attempt."""
        if not self._left or (score := await self.score(response)).correct:
            return Step(done=True)
        self._left -= 1
        return Step(observation=REPAIR.format(error=score.reason))


class Lean(Sourced):
    """Theorems to prove in Lean 4, checked by its kernel."""

    prompt: str = "Prove this in Lean 4. Reply with the proof only.\n\n{header}\n\n{statement} := by"
    """A template over {statement}, {header} and any other column."""
    families: list[Family] | None = Field(None, min_length=1)
    """The generated theorems to use when there is no `path`. By default five, or the theorems of `project`."""
    shares: dict[Family, PositiveInt] = {}
    """How often training draws a family, against 1 for each other. It does not affect the held-out tasks."""
    levels: list[Annotated[int, Field(ge=1, le=3)]] = Field([1, 2, 3], min_length=1)
    """Their difficulties."""
    examples: bool | NonNegativeInt = True
    """Worked examples before each theorem, as earlier turns. True is one of each generated family, and none of rows."""
    repairs: NonNegativeInt = 0
    """How often a rejected proof gets Lean's error back as the next user turn, for another attempt."""
    project: str | None = None
    """A built Lake project, or `mathlib` for the installed one. Headers may import it. With no `path`, its own
    theorems are the tasks, and `files` chooses among them."""
    context_chars: NonNegativeInt = 2000
    """How much of what comes before a project's theorem its prompt shows. A proof may use all of it."""
    server: str | None = Field(None, pattern="^https?://")
    """The URL of a Kimina Lean Server, which then checks the proofs. Its key is read from LEAN_SERVER_API_KEY."""
    workers: Processes = 2
    """Proofs checked at once. Each takes two Lean processes."""
    timeout: PositiveFloat | None = None
    """Seconds to elaborate a proof, and again to check it: 20, and more with a library. A slower proof is wrong."""
    memory_mb: int | None = Field(None, ge=256)
    """What a Lean process may take beyond its modules: 2048, and more with a library. A hungrier proof is wrong."""

    fields = ("statement", "header", *PROOFS)
    offers = ()  # an agent that takes no steps is graded on its one proof

    _checker: Checker | None = None
    _has_checked: bool = False
    _proofs: dict[str, str] = {}

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.repairs >= self.max_turns:
            raise UserError(f"env.repairs={self.repairs} takes {self.repairs + 1} turns. Raise env.max_turns.")
        if self.families and (others := sorted(self.shares.keys() - set(self.families))):
            raise UserError(f"env.shares.{others[0]} is set, but env.families leaves that family out. Add it there.")
        if self.server and self._from_project:
            raise UserError("env.server cannot load a file of env.project. Unset one, or give rows in env.path.")
        return self

    async def setup(self, resources: Resources) -> None:
        if self.server:
            self._checker = KiminaChecker(self.server, self.workers, self.timeout)
        else:
            toolchain = find_toolchain(self._project if self.project else None)
            self._checker = LeanChecker(toolchain, resources.sandbox, self.workers, self.timeout, self.memory_mb)
        await self._checker.open()

    async def teardown(self) -> None:
        if self._checker:
            await self._checker.close()

    def tasks(self, split: Split) -> Sequence[Task]:
        return super().tasks(split) if self.has_rows or (self.eval_path and split == "eval") else self._generated[split]

    def task_from_row(self, row: dict[str, Any]) -> Task:
        header = optional_text(row, "header").strip()
        theorem = Theorem.parse(text(row, "statement"), header)
        prompt = self._prompt(row, header, theorem)
        # The same theorem under another name, or laid out another way, is the same content.
        content = digest(header.split(), theorem.statement.partition(theorem.name)[2].split())
        name = f"{theorem.name}-{content[:8]}"
        return Task(id=name, prompt=prompt, system=self.system_prompt, answer=theorem, content=content)

    def _prompt(self, row: dict[str, Any], header: str, theorem: Theorem) -> str:
        template = self.prompt if header else self.prompt.replace("{header}\n\n", "")
        return fill(template, row | {"header": header, "statement": theorem.statement})

    async def check_task(self, task: Task) -> None:
        assert self._checker
        if not (task.answer.module.package and self._has_checked):  # Lake has compiled a project's own
            await self._checker.check_statement(task.answer)
            self._has_checked = True

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Repairs | None]:
        assert self._checker
        yield Repairs(self._checker, task.answer, self.repairs) if self.repairs else None

    async def verify(self, episode: Episode) -> Score:
        assert self._checker
        if isinstance(episode.state, Repairs):
            return await episode.state.score(episode.response)
        return await grade(self._checker, episode.task.answer, episode.response)

    def reference(self, task: Task) -> str | None:
        given = unpacked(task.columns.get(self.column(task.columns, *PROOFS)))
        proof = given[0] if isinstance(given, list) and given else given
        if isinstance(proof, str) and proof.strip():
            return textwrap.dedent(proof).strip()
        return self._proofs.get(task.id)

    def demonstration(self, task: Task) -> str | None:
        return self.reference(task)

    @property
    def example_rows(self) -> int:
        return 0 if self.examples is True else self.examples

    @property
    def has_rows(self) -> bool:
        return bool(self.path) or self._from_project

    @property
    def _from_project(self) -> bool:
        return bool(self.project) and not (self.path or self.families)

    @property
    def _project(self) -> Path:
        return MATHLIB if self.project == "mathlib" and not Path("mathlib").exists() else Path(self.project or "")

    @cached_property
    def _library(self) -> dict[Split, Sequence[Task]]:
        """Split by file, as a file's later theorems see the proofs of its earlier ones."""
        files = sorted(read_library(self._project, self.files), key=lambda file: digest(file.path))
        wanted = 0 if self.eval_path else math.ceil(self.holdout * sum(len(file.places) for file in files))
        parts: dict[Split, list[Sequence[Task]]] = {"train": [], "eval": []}
        for file in files:
            is_held_out = wanted > 0 and (file is not files[-1] or bool(parts["train"]))
            parts["eval" if is_held_out else "train"].append(Lazy(len(file.places), partial(self._task_in, file)))
            wanted -= len(file.places)
        return {split: joined(own) for split, own in parts.items()}

    def _task_in(self, file: SourceFile, number: int) -> Task:
        theorem = file.theorem(number)
        # Whole paragraphs only.
        shown = f"\n\n{theorem.header}"[-self.context_chars - 2 :].partition("\n\n")[2].strip()
        names = {"name": theorem.name, "full_name": file.places[number].full_name}
        row = Columns({"file": file.path, **names, "statement": theorem.statement})
        content = digest(file.path, number, theorem.statement)
        return Task(
            id=f"{theorem.name}-{content[:8]}",
            prompt=self._prompt(row, shown, theorem),
            system=self.system_prompt,
            answer=theorem,
            content=content,
            origin=f"{file.path}, {theorem.name}",
            columns=row.adding({"proof": file.proof(number)}),
        )

    @cached_property
    def _held_out(self) -> Sequence[Task]:
        return self._library["eval"] if self._from_project and not self.eval_path else super()._held_out

    @cached_property
    def _training(self) -> Sequence[Task]:
        return self._library["train"] if self._from_project else super()._training

    @cached_property
    def _generated(self) -> dict[Split, list[Task]]:
        families = self.families or list(dict.fromkeys([*DEFAULT_FAMILIES, *self.shares]))
        solved = families if self.examples is True else families[: self.examples]
        shown = [self._generate(family, 2, "train", 1, set())[0] for family in solved]
        examples = [(task, self._proofs[task.id]) for task in shown]
        seen = {task.content for task in shown}
        return {
            split: [
                with_examples(task, examples)
                for family in families
                for level in self.levels
                for task in self._generate(family, level, split, count, seen)
                for _ in range(self.shares.get(family, 1) if split == "train" else 1)
            ]
            for split, count in GENERATED.items()
        }

    def _generate(self, family: str, level: int, split: Split, count: int, seen: set[str]) -> list[Task]:
        rng = random.Random(derive_seed(family, level, split))
        tasks: list[Task] = []
        for _ in range(100 * count):  # a small family may run out
            statement, proof = FAMILIES[family](rng, level)
            task = self.task_from_row({"statement": f"theorem t {statement}"})
            if task.content not in seen and split_of(task.content, 0.2) == split:
                seen.add(task.content)
                tasks.append(replace(task, id=f"{family}{level}-{task.content[:8]}", data={"family": family}))
                self._proofs[tasks[-1].id] = proof
                if len(tasks) == count:
                    break
        return tasks
