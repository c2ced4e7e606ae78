"""Task folders in Harbor's format, as Terminal-Bench and the SWE-bench adapter ship them."""

import logging
import math
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat, PrivateAttr, field_validator

from rlexp.core.components import Environment, Resources
from rlexp.core.errors import Fault, NoSolution, UserError, shorten
from rlexp.core.records import Columns, Episode, Score, Split, Task
from rlexp.core.sandbox import Box, Run, Spec
from rlexp.core.secrets import MARK, redact
from rlexp.core.seeds import digest
from rlexp.core.waiting import off_the_clock
from rlexp.data.text import read_text
from rlexp.integrations.harbor.artifacts import carry
from rlexp.integrations.harbor.fetching import fetched
from rlexp.integrations.harbor.folder import Folder, find_tasks
from rlexp.integrations.harbor.planted import Sweeper
from rlexp.integrations.harbor.spec import HOST, compose_file, make_spec
from rlexp.integrations.harbor.tools import Prepared, prepare
from rlexp.integrations.harbor.verifier import (
    CHORE_SECONDS,
    TAIL_BYTES,
    Broken,
    TestRun,
    may_not_work_here,
    run_script,
    run_tests,
    text_in,
    upload,
    what_was_lacking,
)
from rlexp.sandboxes.terminal import Terminal

log = logging.getLogger(__name__)

UNSTATED_SECONDS = 1800
ORACLE_LOG = "/logs/agent/oracle.txt"


@dataclass(frozen=True)
class State:
    box: Box
    tools: list[Callable[..., Any]]


class Harbor(Environment):
    """Task folders in Harbor's format. The agent works in a sandbox, and the task's own tests grade what it leaves."""

    path: str | None = None
    """One task's folder, or a folder that holds tasks at any depth."""
    eval_path: str | None = None
    """The same, for the held-out tasks."""
    repo: str | None = None
    """A git repository of tasks, used when there is no `path`. It is fetched once, into the cache."""
    revision: str = "HEAD"
    """Its commit (in full), tag or branch."""
    repo_folder: str = ""
    """The folder in it that holds the tasks."""
    holdout: float = Field(0.1, ge=0, lt=1)
    """The share of `path` to hold out when there is no `eval_path`. One task is always left to train on."""
    exclude: list[str] = []
    """Tasks to leave out, by their path under `path` or `eval_path`. Wildcards work."""
    image: str | None = None
    """Replays each Dockerfile on this image instead of the task's. `host` is this machine's own programs."""
    skip_run: str = ""
    """A regular expression. RUN steps that hold a match are left out, as in apt-get with image=host."""
    prepare_tests: bool = True
    """Runs the install commands of tests/test.sh once, at set-up, so that grading needs no network."""
    keep_running: list[str] = []
    """Tasks whose tests need a server that the agent started. Its processes then live on, and could forge a reward."""
    reward_key: str = "reward"
    """The entry of reward.json that counts, where it has several."""
    pass_env: list[str] = []
    """The names of your environment variables that a task.toml may read."""
    trust_setup: bool = False
    """Gives the tasks' Dockerfiles the passwords in the addresses of your proxies and package indexes."""
    max_seconds: PositiveFloat | None = None  # type: ignore[assignment]
    """Replaces each task's own time limit for the agent. Waiting for the model does not count."""

    offers: ClassVar = ("tools", "box")

    _resources: Resources
    _prepared: bool = False
    _folders: dict[str, Folder] = PrivateAttr(default_factory=dict)
    _scripts: dict[Path, Prepared] = PrivateAttr(default_factory=dict)
    _variables: dict[str | None, dict[str, str]] = PrivateAttr(default_factory=dict)
    # What the tests gave in a fresh box or in a solved one, for the tasks whose tools have been seen to work.
    _controls: dict[str, TestRun] = PrivateAttr(default_factory=dict)

    @field_validator("skip_run")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None

    async def setup(self, resources: Resources) -> None:
        if not resources.sandbox.isolated:
            raise UserError(
                "env=harbor writes to /app, /tests and /logs, which must not be your own. Set sandbox=bubblewrap."
            )
        self._resources = resources
        await resources.sandbox.check()

    def tasks(self, split: Split) -> Sequence[Task]:
        if self.eval_path:
            return self._apart if split == "eval" else self._all
        ranked = sorted(self._all, key=lambda task: task.content)  # a hash, so no seed moves a task across
        count = min(math.ceil(self.holdout * len(ranked)), len(ranked) - 1)
        return ranked[:count] if split == "eval" else ranked[count:]

    def all_tasks(self) -> Sequence[Task]:
        return self._apart if self.eval_path else self._all

    @cached_property
    def _all(self) -> list[Task]:
        if self.path or not self.repo:
            return self._read("path", self.path)
        return self._read("repo_folder", str(fetched(self.repo, self.revision) / self.repo_folder))

    @cached_property
    def _apart(self) -> list[Task]:
        return self._read("eval_path", self.eval_path)

    def _find(self, key: str, path: str | None) -> dict[str, Path]:
        """The tasks' folders, by id."""
        if not path or not os.path.isdir(path):
            problem = f"env.{key}={path} is not a folder" if path else "env=harbor has no tasks of its own"
            raise UserError(f"{problem}. Set env.{key} to a task's folder, or to a folder of them.")
        root = Path(os.path.abspath(path))
        return {str(found.relative_to(root)) if found != root else root.name: found for found in find_tasks(root)}

    def _read(self, key: str, path: str | None) -> list[Task]:
        named = self._find(key, path)
        tasks = []
        problems = {}
        for name in (name for name in named if not _matches(name, self.exclude)):
            try:
                tasks.append(self._task(name, named[name]))
            except UserError as error:
                problems[name] = error
        if problems:
            raise UserError(f"{next(iter(problems.values()))}\n{_how_to_exclude(*problems)}")
        if not tasks:
            raise UserError(f"env.{key}={path} holds no task.toml, or env.exclude leaves none. Name a folder of tasks.")
        return tasks

    def _task(self, name: str, path: Path) -> Task:
        folder = self._folder(str(path))
        return Task(
            prompt=folder.instruction,
            answer=str(path),
            id=name,
            content=digest(path.name, folder.instruction),  # tasks may differ in their files alone
            columns=Columns(folder.config.metadata),
        )

    def _folder(self, path: str) -> Folder:
        if path not in self._folders:
            self._folders[path] = Folder.read(Path(path))
        return self._folders[path]

    def time_limit(self, task: Task) -> float:
        return self.max_seconds or self._folder(task.answer).config.agent.timeout_sec or UNSTATED_SECONDS

    async def check_task(self, task: Task) -> None:
        folder = self._folder(task.answer)
        try:
            for for_verifier in {False, folder.config.verifier.is_separate}:
                make_spec(folder, self.image, self.skip_run, {}, for_verifier)
            for section in (folder.config.environment, folder.config.verifier):
                self._filled(section.env, folder)
        except UserError as error:
            raise UserError(f"{error}\n{_how_to_exclude(task.id)}") from None
        if compose := compose_file(folder.path / "environment"):
            log.warning("%s is not used: only the task's docker_image runs, with no other service.", compose)
        if not self._prepared:  # one image shows whether this sandbox can run any; the rest are built when drawn
            self._prepared = True
            await self._resources.sandbox.prepare(await self._spec(folder))

    def _filled(self, env: Mapping[str, str], folder: Folder) -> dict[str, str]:
        """A downloaded task must not be able to help itself to the user's secrets."""
        filled = dict(env)
        for key, value in env.items():
            if found := re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", value):
                name, default = found.groups()
                filled[key] = os.environ.get(name, default) if name in self.pass_env else default
                if filled[key] is None:
                    raise UserError(f"{folder.path}/task.toml reads {name}. Export it, and set env.pass_env=[{name}].")
        return filled

    def _hide(self, text: str) -> str:
        for value in sorted((os.environ.get(name, "") for name in self.pass_env), key=len, reverse=True):
            if len(value) >= 4:  # a shorter one is a switch, and is found everywhere
                text = text.replace(value, MARK)
        return redact(text)

    def _script(self, folder: Folder) -> Prepared | None:
        """None if test.sh runs as it is."""
        if not self.prepare_tests or folder.has_test_image:
            return None
        if folder.path not in self._scripts:
            tests = folder.path / "tests"
            self._scripts[folder.path] = prepare(read_text(tests / "test.sh"), text_in(tests), self.image != HOST)
        return self._scripts[folder.path] if self._scripts[folder.path].steps else None

    async def _spec(self, folder: Folder, for_verifier: bool = False) -> Spec:
        verifier = folder.config.verifier
        spec, inherits = make_spec(folder, self.image, self.skip_run, {}, for_verifier)
        if inherits:
            spec, _ = make_spec(folder, self.image, self.skip_run, await self._variables_of(spec.image), for_verifier)
        if for_verifier == verifier.is_separate and (script := self._script(folder)):
            steps = [replace(step, env={**spec.env, **step.env}) for step in script.steps]
            spec = replace(spec, setup=[*spec.setup, *steps], setup_seconds=spec.setup_seconds + verifier.timeout_sec)
        setup = [replace(step, trusted=self.trust_setup) if isinstance(step, Run) else step for step in spec.setup]
        options = (for_verifier and verifier.environment) or folder.config.environment
        return replace(
            spec,
            setup=setup,
            kits=() if for_verifier else self._resources.kits,
            env={**spec.env, **self._filled(options.env, folder)},
        )

    async def _variables_of(self, image: str | None) -> dict[str, str]:
        """For a line such as ENV PATH=/opt/bin:$PATH."""
        if image not in self._variables:
            async with self._resources.sandbox.open(Spec(image=image)) as box:
                result = await box.exec("cat /proc/self/environ", seconds=CHORE_SECONDS)
            if result.status:
                raise Fault(f"The variables of the image {image} cannot be read: {shorten(result.stderr)}")
            self._variables[image] = dict(entry.partition("=")[::2] for entry in result.stdout.split("\0"))
        return self._variables[image]

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[State]:
        async with self._resources.sandbox.open(await self._spec(self._folder(task.answer))) as box:
            # It stops before the tool's own limit does, so that the model sees the output so far.
            yield State(box, [Terminal(box, 0.9 * self.tool_timeout).bash])

    async def run_reference(self, task: Task, state: State) -> str:
        """Runs the task's solution in the box, for agent=oracle."""
        folder = self._folder(task.answer)
        if not folder.has_solution:
            raise NoSolution(f"{folder.path} has no solution/solve.sh for agent=oracle to run. Add one.")
        env = {"DEBIAN_FRONTEND": "noninteractive", **self._filled(folder.config.solution.env, folder)}
        await upload(state.box, folder.path / "solution", "solve.sh")
        result = await run_script(state.box, "/solution/solve.sh", ORACLE_LOG, self.time_limit(task), env)
        said = await state.box.exec(f"tail -c {TAIL_BYTES} {ORACLE_LOG}", seconds=CHORE_SECONDS)
        return f"solution/solve.sh exited with status {result.status}\n{self._hide(said.stdout)[-2000:]}".strip()

    async def verify(self, episode: Episode) -> Score:
        task = episode.task
        state = episode.state
        with off_the_clock():  # under reward.timeout, making the tests hang would turn a 0 into an error
            try:
                restored = await self._sweep(task, state)
            except Broken as broken:
                return Score(value=0.0, correct=False, reason=f"the agent broke the tests: {broken}")
            outcome = await self._test(task, state)
            if outcome.passed:
                self._controls.setdefault(task.answer, outcome)
            else:
                outcome = await self._rule_out_the_box(task, state, outcome)
            if outcome.timed_out:
                return Score(value=0.0, correct=False, reason=outcome.reason)
            if outcome.value is None:
                return await self._blame(task, outcome)
        note = f" (without the agent's {shorten(', '.join(restored))}, which tools load unasked)" if restored else ""
        return Score(value=outcome.value, correct=outcome.passed, parts=outcome.parts, reason=outcome.reason + note)

    async def _sweep(self, task: Task, state: State) -> list[str]:
        folder = self._folder(task.answer)
        spec = await self._spec(folder)
        if not _matches(task.id, self.keep_running):
            await state.box.halt()
        return await Sweeper(folder.path, folder.instruction, lambda: self._resources.sandbox.open(spec)).sweep(
            state.box
        )

    async def _test(self, task: Task, state: State) -> TestRun:
        folder = self._folder(task.answer)
        if not _matches(task.id, self.keep_running):
            await state.box.halt()
        env = self._filled(folder.config.verifier.env, folder)
        script = self._script(folder)
        async with AsyncExitStack() as stack:
            box = state.box
            if folder.config.verifier.is_separate:
                box = await stack.enter_async_context(self._resources.sandbox.open(await self._spec(folder, True)))
                try:
                    await carry(folder.config.artifacts, state.box, box)
                except Broken as broken:
                    return TestRun(reason=str(broken))
            return await run_tests(box, folder, script.text if script else None, env, self.reward_key, self._hide)

    async def _blame(self, task: Task, outcome: TestRun) -> Score:
        """The agent is to blame for a missing reward if a box that it never touched gives one."""
        async with self.open(task) as untouched:
            control = await self._test(task, untouched)
        if control.value is None:
            raise Fault(f"The tests give no reward, even in an untouched box: {control.reason}")
        return Score(
            value=min(control.value, 0.0), correct=False, reason=f"the agent broke the tests: {outcome.reason}"
        )

    def _may_not_work_here(self, folder: Folder) -> bool:
        return may_not_work_here(folder)

    async def _rule_out_the_box(self, task: Task, state: State, outcome: TestRun) -> TestRun:
        """Tests fail whatever the agent did if they lack their tools, their server or the time. It could feign that."""
        folder = self._folder(task.answer)
        is_doubtful = folder.has_solution and (outcome.timed_out or self._may_not_work_here(folder))
        if not (outcome.lacks_tools or is_doubtful):
            return outcome
        control = self._controls.get(task.answer)
        lacking = ""
        said = ""
        if control is None or outcome.lacks_tools > control.lacks_tools:  # the network may have gone since
            async with self.open(task) as fresh:
                if folder.has_solution:
                    said = await self.run_reference(task, fresh)
                    lacking = await what_was_lacking(fresh.box, ORACLE_LOG, self._hide)
                control = await self._test(task, fresh)
        if lacking and (control.value or 0) <= 0:
            raise Fault(
                f"The task's own solution fails here, after it printed: {lacking}\nA box has no network and no root "
                f"user. Put what it needs into the image, or set sandbox.network=true. {_how_to_exclude(task.id)}"
            )
        if control.lacks_tools and not control.passed:
            raise Fault(
                "The tests need the network, or a tool that they could not install. Install it in the image, or set "
                f"sandbox.network=true. In a fresh box, {control.reason}"
            )
        if is_doubtful and (control.value or 0) <= 0:
            raise Fault(
                f"The task's own solution fails here too: {control.lacking or control.reason}\n"
                f"The solution ended with: {' '.join(said[-400:].split())}\nThe tests may need root, tools that they "
                f"could not install, more time, or env.keep_running. {_how_to_exclude(task.id)}"
            )
        self._controls[task.answer] = control
        # A download may fail only once.
        return await self._test(task, state) if outcome.lacks_tools > control.lacks_tools else outcome


def _matches(name: str, patterns: list[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _how_to_exclude(*names: str) -> str:
    which = "this task" if len(names) == 1 else f"the {len(names)} tasks that have such problems"
    return f"To leave out {which}: env.exclude=[{shorten(','.join(names), 2000)}]"
