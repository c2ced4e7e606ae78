"""The trajectory service of a training run."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlexp.core.errors import Fatal, UserError, describe
from rlexp.core.models import Samples, TokenScorer
from rlexp.core.records import Group, Split, Task
from rlexp.core.waiting import cancel
from rlexp.envs.remote import Remote
from rlexp.models.chat import ChatFormat, plain_if_base
from rlexp.plan.settings import Settings
from rlexp.rollout.adaptive import Stages
from rlexp.rollout.diagnostics import TokenLimit
from rlexp.rollout.evaluation import Evaluation
from rlexp.rollout.runner import Runs
from rlexp.rollout.token_policy import TokenPolicies
from rlexp.runs.folder import QUEUE
from rlexp.serving.http import HttpServer
from rlexp.serving.open_gateway import OpenGateway
from rlexp.serving.settings import USUAL_PORT
from rlexp.serving.trajectories.atropos import AtroposRoutes
from rlexp.serving.trajectories.batches import BATCHES_AHEAD, Registration
from rlexp.serving.trajectories.journal import Journal
from rlexp.serving.trajectories.native import POLL_SECONDS, Terms
from rlexp.serving.trajectories.queue import ServiceQueue, Steps
from rlexp.serving.trajectories.routes import native_routes
from rlexp.serving.trajectories.service import COUNTED, TrajectoryService
from rlexp.serving.trajectories.slots import RemoteShare
from rlexp.serving.trajectories.token_checks import TokenChecker, fingerprint
from rlexp.training.distill import TEACHER


@dataclass
class _Examiner:
    """Has a service play its held-out task number `draw`."""

    name: str
    queue: ServiceQueue
    patience: float

    async def run(self, task: Task, split: Split, draw: int, size: int, seed: int, stages: Stages = ()) -> Group:
        return await self.queue.evaluate(draw, size, self.patience)


class Hosting:
    """Building it claims the port, so that a clash shows before any weights are loaded."""

    service: TrajectoryService

    def __init__(self, settings: Settings, reserved: list[Task], stack: AsyncExitStack) -> None:
        self._reserved = sorted({mark for task in reserved for mark in (task.content, *task.aliases)})
        self._settings = settings
        self._stack = stack
        self._remote = [(spec, spec.env) for spec in settings.sources if isinstance(spec.env, Remote)]
        self._launchers = [launcher for spec, env in self._remote if (launcher := env.launcher(spec.name))]
        self._server = HttpServer(settings.run.serve, USUAL_PORT if len(self._remote) > len(self._launchers) else 0)
        stack.push_async_callback(self._server.close)
        self._counted: Counter[str] = Counter()
        self._waited = False

    async def install(self) -> None:
        for launcher in self._launchers:
            await launcher.install()

    async def open(self, folder: Path, step: int, version: int, sampler: Samples, chat: ChatFormat) -> None:
        settings = self._settings
        stack = self._stack
        server = self._server
        journal = stack.enter_context(closing(Journal(folder / QUEUE)))
        with journal.change():
            journal.give_back(step)
        checker = TokenChecker(chat, settings.run.serve.check_tokenizer, version)
        local = {spec.name: spec.weights.get("min_share", 0) for spec in settings.specs}
        self.service = service = TrajectoryService(
            journal, settings.run.serve, Steps(step, version - step), self._terms(chat), checker, self._slots(), local
        )
        service.group_size = settings.trainer.group_size
        self._counted = service.counts.copy()
        service.max_staleness = settings.trainer.max_staleness
        server.refused = service.refused
        server.failed = self._fail
        teacher = self._teacher(chat)
        gateway = OpenGateway(
            TokenPolicies(sampler, chat, settings.sampler), teacher, checker.check_prompt, checker.saw
        )
        atropos = AtroposRoutes(service, self._registration(folder, chat))
        await server.start(gateway.routes | atropos.routes | native_routes(service))
        stack.push_async_callback(server.close)  # again, so that it ends before the sampler and the journal
        work = [one.keep(service, server.own_url, chat, folder) for one in self._launchers]
        tasks = list(map(asyncio.create_task, [service.watch(), *work]))
        for task in tasks:
            task.add_done_callback(self._fail_with)
        stack.push_async_callback(cancel, tasks)
        print(f"Services can join at {server.url}", flush=True)

    def _teacher(self, chat: ChatFormat) -> TokenScorer | None:
        """To one with another tokenizer, a caller's ids would be noise."""
        with suppress(UserError):
            if teacher := self._settings.models.get(TEACHER):
                same = fingerprint(ChatFormat(plain_if_base(teacher.text_side))) == fingerprint(chat)
                return teacher if same else None
        return None

    def _fail_with(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._fail(Fatal(f"The trajectory service has failed: {describe(error)}"))

    def _fail(self, fault: Fatal) -> None:
        for queue in self.service.queues.values():
            queue.failure = fault
        self.service.landed.set()

    def _slots(self) -> list[RemoteShare]:
        own = {launcher.name for launcher in self._launchers}
        return [
            RemoteShare(spec.name, env.protocol, shared=spec.name not in own, **spec.weights)
            for spec, env in self._remote
        ]

    def _terms(self, chat: ChatFormat) -> Terms:
        settings = self._settings
        return Terms(
            samples=True,
            model=settings.model.model_dump(exclude={"trust_remote_code"}),
            context=chat.context,
            temperature=settings.sampler.temperature,
            eval_temperature=settings.run.eval.temperature,
            roles=settings.trainer.roles,
            seed=settings.run.seed,
            steps=settings.trainer.steps,
            reserved=self._reserved,
        )

    def _registration(self, folder: Path, chat: ChatFormat) -> Registration:
        trainer = self._settings.trainer
        run = self._settings.run
        return Registration(
            wandb_group=folder.resolve().name,
            wandb_project="rlexp",
            batch_size=trainer.groups_per_step * trainer.group_size,
            max_token_len=chat.context or -1,
            checkpoint_dir=str(folder.resolve() / "atropos"),
            save_checkpoint_interval=run.checkpoint.every,
            starting_step=0,
            # An environment quits once the step plus its queue, in batches, is past this.
            num_steps=trainer.steps + BATCHES_AHEAD + trainer.max_staleness + 1,
        )

    def covered(self, step: int) -> None:
        with self.service.journal.change():
            self.service.journal.forget(step)

    def metrics(self) -> dict[str, float]:
        """Since the last call."""
        new = self.service.counts - self._counted
        self._counted = self.service.counts.copy()
        return {f"service/{name}": new[name] for name in COUNTED} | {"service/waiting": self.service.waiting}

    async def evaluations(self) -> list[tuple[Evaluation, Runs]]:
        """Of the services that are there, or should be. The first time, it waits for those that the config names."""
        run = self._settings.run
        service = self.service
        if not run.eval.tasks:
            return []
        if not self._waited:
            self._waited = True
            await self._until_joined()
        return [
            (
                Evaluation(
                    name=name,
                    tasks=[Task(prompt=name)] * min(count, run.eval.count or count),
                    samples=run.eval.samples,
                    seed=run.seed,
                    limit=TokenLimit(0, f"the sampler.max_tokens of {name}"),
                ),
                _Examiner(name, queue, run.mix.patience),
            )
            for name, queue in service.queues.items()
            if (count := queue.record.held_out) and (queue.record.present or name in service.slots)
        ]

    async def _until_joined(self) -> None:
        service = self.service
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.run.mix.patience):
                if names := service.awaited():
                    print(f"Waiting for a service to evaluate: {', '.join(names)}", flush=True)
                while service.awaited():
                    await asyncio.sleep(0.1)

    async def finish(self) -> None:
        """Tells the services that the run is done."""
        self.service.finish()
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * POLL_SECONDS):
                while any(queue.heard for queue in self.service.queues.values()):
                    await asyncio.sleep(0.02)
