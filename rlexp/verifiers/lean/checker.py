"""Checks proofs in pairs of Lean workers. Worker.lean says what each of a pair may be trusted with."""

import os
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rlexp.core.errors import Fault, UserError, shorten
from rlexp.core.sandbox import Command, Process, Sandbox
from rlexp.core.waiting import call, gather
from rlexp.runtime.pool import ProcessSlot, WorkerPool
from rlexp.runtime.process import NoReply
from rlexp.verifiers.lean.source import Attempt, Module, Refused, Theorem
from rlexp.verifiers.lean.toolchain import SOUND_COUNTS, SOUND_INDUCTIVES, Toolchain, compile_worker

IMPORT_SECONDS = 300
# A worker is replaced after this many requests, so that what it has leaked counts against no proof.
MAX_REQUESTS = 5000
# Stacks that Lean reserves and hardly touches. Like its mapped libraries, they count against a memory cap.
RESERVED_MB = 1536
# Too little for a term to overflow a reference count.
SAFE_JUDGE_MB = 16_000
# For each proof that is checked at once, so many sets of imports stay loaded.
WARM_MODULES = 4
# The limits of a proof in core Lean. Its search grows with the library, so each GB of that adds to them.
SECONDS = 20
SECONDS_PER_GB = 20
MEMORY_MB = 2048
MEMORY_MB_PER_GB = 512


class _Pair(NamedTuple):
    elaborator: ProcessSlot
    judge: ProcessSlot


class LeanChecker:
    def __init__(
        self, toolchain: Toolchain, sandbox: Sandbox, workers: int, seconds: float | None, memory_mb: int | None
    ) -> None:
        gigabytes = toolchain.libraries_mb / 1024
        self._toolchain = toolchain
        self._sandbox = sandbox
        self._seconds = seconds or round(SECONDS + SECONDS_PER_GB * gigabytes)
        self._memory_mb = memory_mb or round(MEMORY_MB + MEMORY_MB_PER_GB * gigabytes)
        pairs = [_Pair(self._slot("elaborator"), self._slot("judge")) for _ in range(workers * WARM_MODULES)]
        self._pool = WorkerPool(pairs, at_once=workers)

    def _slot(self, role: str) -> ProcessSlot:
        return ProcessSlot(partial(self._start, role), MAX_REQUESTS)

    async def open(self) -> None:
        await self._sandbox.check()
        self._program: Path = await call(compile_worker, self._toolchain)

    async def close(self) -> None:
        await gather(worker.stop() for pair in self._pool.workers for worker in pair)

    async def check_statement(self, theorem: Theorem) -> None:
        async with self._borrow(theorem.module) as pair:
            await self._prepare(pair.judge, theorem, "state")

    async def check(self, theorem: Theorem, attempt: Attempt) -> None:
        """Raises `Refused`, or `UserError` for a statement that does not compile, or `Fault` if Lean cannot run."""
        async with self._borrow(theorem.module) as pair:
            judge = await self._prepare(pair.judge, theorem, "state")
            proof = await self._elaborate(pair.elaborator, theorem, attempt)
            await self._ask(judge, {"do": "judge", "proof": proof})

    def _borrow(self, module: Module) -> AbstractAsyncContextManager[_Pair]:
        return self._pool.borrow(lambda pair: pair.judge.arguments == (module,))

    async def _prepare(self, worker: ProcessSlot, theorem: Theorem, what: str) -> Process:
        """Has a worker read the task's own text. None of its time or its faults are the proof's."""
        process = await worker.ready(theorem.module)
        request = {"do": what, "header": theorem.parts, "statement": theorem.statement, "name": theorem.name}
        try:
            reply = await process.ask(request, IMPORT_SECONDS)
        except NoReply as error:
            raise Fault(f"Lean, reading the task {theorem.name}, {error}") from error
        if "error" in reply:
            raise UserError(f"Lean cannot use the statement or header of {theorem.name}. Mend it: {reply['error']}")
        return process

    async def _elaborate(self, worker: ProcessSlot, theorem: Theorem, attempt: Attempt) -> Any:
        request = {"do": "elaborate", "header": theorem.parts, "sources": attempt.sources, "name": attempt.name}
        process = await self._prepare(worker, theorem, "header")
        try:
            return (await self._ask(process, request, hostile=attempt.may_run_code)).get("proof")
        finally:
            if attempt.may_run_code:  # whatever it did to this process, no other response will meet
                await worker.stop()

    async def _ask(self, process: Process, request: dict[str, Any], *, hostile: bool = False) -> dict[str, Any]:
        try:
            reply = await process.ask(request, self._seconds)
        except NoReply as error:
            if process.killed_from_outside and not hostile:  # code that can run could kill itself to go unscored
                raise Fault(f"A Lean worker was killed; it {error}") from error
            limits = f"env.timeout={self._seconds:g}, env.memory_mb={self._memory_mb}"
            raise Refused(f"Lean was stopped ({limits}); it {error}") from error
        if "error" in reply:
            raise Refused(reply["error"])
        return reply

    async def _start(self, role: str, module: Module) -> Process:
        toolchain = self._toolchain
        memory_mb = self._memory_mb + RESERVED_MB + toolchain.own_mb + toolchain.libraries_mb
        if role == "judge" and toolchain.version < SOUND_COUNTS:
            memory_mb = min(memory_mb, SAFE_JUDGE_MB)
        process = await self._sandbox.spawn(
            Command(
                argv=[str(self._program)],
                env={
                    "LEAN_PATH": os.pathsep.join(map(str, toolchain.libraries)),
                    "LEAN_NUM_THREADS": "1",
                    "LEAN_STACK_SIZE_KB": "65536",
                },
                readable=(toolchain.sysroot, self._program, *toolchain.libraries),
                memory_mb=memory_mb,
            )
        )
        request = {
            "role": role,
            "sysroot": str(toolchain.sysroot),
            "imports": module.imports,
            "module": module.name,
            "package": module.package,
            "skip_proofs": module.skip_proofs,
            "any_inductive": toolchain.version >= SOUND_INDUCTIVES,
        }
        try:
            reply = await process.ask(request, IMPORT_SECONDS)
        except NoReply as error:
            raise Fault(f"Lean failed to start (env.memory_mb={self._memory_mb}); it {error}") from error
        if "error" in reply:
            await process.kill()
            raise UserError(
                f"Lean cannot {shorten(' '.join(module.imports.split()))}: {shorten(reply['error'].splitlines()[0])}. "
                "Set env.project to a built Lake project that has it."
            )
        return process
