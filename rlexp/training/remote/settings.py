"""What a back end's plugin subclasses. docs/reference/backends.md describes the service that goes with it."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from packaging.requirements import Requirement
from pydantic import PositiveFloat, PositiveInt

from rlexp.config import shipped
from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.core.models import Learner, Sampler, Weights
from rlexp.core.placement import Cluster
from rlexp.models.adapters import has_adapter, merged
from rlexp.models.compute import compute
from rlexp.models.settings import SamplerSettings, Site
from rlexp.runtime import programs
from rlexp.training.backend import Backend, Job
from rlexp.training.remote.service import STATE, Service
from rlexp.training.trainer import Trainer

if TYPE_CHECKING:
    from rlexp.training.remote.learner import RemoteLearner

# What the learner does, each with the value that asks nothing of it. The rest of `trainer` is the driver's work.
NEUTRAL = {
    f"trainer.{name}": Trainer.model_fields[name].default
    for name in (
        "max_staleness", "weight_decay", "lora_rank", "lora_alpha", "lora_targets", "gradient_checkpointing",
        "packing", "pack_tokens",
    )
} | {"trainer.max_grad_norm": 0, "sampler.temperature": 1, "model.revision": None}  # fmt: skip
# A service's rows and losses have no place for these.
NEVER = {"trainer.qlora": False, "trainer.kl": 0, "trainer.entropy_bonus": 0, "trainer.top_k": 0, "trainer.trl": {}}
LOSSES = ("ppo", "cispo", "sft")
# These take their options from trainer.trl.
OTHER_SCHEDULES = ("cosine_with_min_lr", "warmup_stable_decay")
# TRL's, as transformers sets them.
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}


class RemoteBackend(Backend):
    """Trains and samples through a service: a class that runs in a process of its own, and deals in plain data."""

    python: str | None = None
    """The Python that has its packages. By default, that of `make NAME` if it is there, or else rlexp's own."""
    close_timeout: PositiveFloat = 300
    """Seconds to release what the run holds, however it ends."""

    # FILE.py:CLASS, beside the subclass's own file.
    service: ClassVar[str]
    # What its Python must have, as pip takes it.
    requires: ClassVar[str]
    # The variable with its key, if it needs one.
    key: ClassVar[str | None] = None
    hosted: ClassVar[bool] = True
    # Of the keys in `NEUTRAL`. Any other is refused unless it has that value.
    honours: ClassVar[frozenset[str]] = frozenset()

    @property
    def interpreter(self) -> str:
        return programs.python_for(str(self.sampler), self.python)

    @property
    def is_tied_here(self) -> bool:
        return not self.hosted

    def gpus_of(self, available: int) -> int:
        return 0 if self.hosted else super().gpus_of(available)

    def refusals(self, job: Job) -> dict[str, object]:
        """The settings that it cannot honour, each with a value that it can. A subclass may add its own."""
        given = {f"trainer.{name}": value for name, value in job.trainer}
        given |= {"sampler.temperature": job.temperature, "model.revision": job.model.revision}
        fixed = {key: fine for key, fine in NEUTRAL.items() if key not in self.honours} | NEVER
        found = {key: fine for key, fine in fixed.items() if given.get(key, 0) != fine}
        if job.trainer.schedule in OTHER_SCHEDULES:
            found["trainer.schedule"] = "cosine"
        if job.trainer.loss not in LOSSES:
            found["trainer.loss"] = "ppo"
        return found | ({"backend.gpus": None} if self.hosted and self.gpus else {})

    def prepare(self) -> None:
        if self.key and not os.environ.get(self.key, "").strip():
            raise UserError(f"backend={self.sampler} needs a key. Export it as {self.key}.")
        wanted = Requirement(self.requires)
        asking = [self.interpreter, "-c", f"from importlib.metadata import version; print(version({wanted.name!r}))"]
        try:
            found = programs.run(asking, 60).strip()
        except programs.ProgramFailed as failure:
            if failure.status is None:
                raise UserError(f"backend.python={failure}. Name another.") from None
            found = ""
        if not (found and wanted.specifier.contains(found, prereleases=True)):
            raise UserError(
                f"backend={self.sampler} needs '{self.requires}', and {self.interpreter} has {found or 'none'}. "
                f"{shipped.how_to_get('backend', str(self.sampler)) or 'Install it in a virtual environment'}, "
                "or set backend.python to a Python that has it."
            )

    def check_checkpoint(self, checkpoint: Path) -> None:
        files.read_json(checkpoint / STATE)

    async def open(self, job: Job, cluster: Cluster) -> Learner:
        if self.hosted:
            return await self._start(job, {})
        place = cluster.here(self.gpus_of(cluster.gpus))
        assert place, "any other runtime has been refused"
        return await self._start(job, {"CUDA_VISIBLE_DEVICES": ",".join(place.gpus)})

    async def export(self, job: Job, checkpoint: Path, folder: Path) -> None:
        from rlexp.training.export import merge_adapter

        await self.export_adapter(job, checkpoint, folder)
        await compute(lambda: merge_adapter(job, folder), "the export", "the memory that other programs take")

    async def export_adapter(self, job: Job, checkpoint: Path, folder: Path) -> None:
        """Whole weights, where those are what the service has."""
        learner = await self._start(job, {})
        try:
            await learner.export(folder, checkpoint)
        finally:
            await learner.close()

    async def _start(self, job: Job, env: dict[str, str]) -> "RemoteLearner":
        from rlexp.training.remote.learner import RemoteLearner

        if self.hosted and has_adapter(job.model):
            raise UserError(f"backend={self.sampler} cannot start from the adapter in {job.model.name}. Name its base.")
        job = replace(job, model=merged(job.model))
        owner = next(kind for kind in type(self).__mro__ if "service" in vars(kind))
        target = Path(inspect.getfile(owner)).parent / self.service
        plain = {"model": job.model.model_dump(), "trainer": job.trainer.model_dump(mode="json"), "adam": ADAM}
        plain |= {"temperature": job.temperature, "seed": job.seed}  # type: ignore[dict-item]
        service = Service(str(self.sampler), self.interpreter, env, self.close_timeout)
        try:
            await service.create(str(target), self.model_dump(mode="json"), plain)
        except BaseException:
            await service.close()
            raise
        return RemoteLearner(service, job, overlaps="trainer.max_staleness" in self.honours)


class RemoteSampler(SamplerSettings):
    """The sampler of a remote back end, which chooses it."""

    concurrency: PositiveInt = 128
    """Requests at once."""
    timeout: PositiveFloat = 1800
    """Seconds for one whole reply."""

    of_backend: ClassVar[bool] = True

    @property
    def capacity(self) -> int:
        return self.concurrency

    async def open(self, weights: Weights, site: Site) -> Sampler:
        from rlexp.training.remote.sampler import ServiceSampler

        return ServiceSampler(weights, self.concurrency, self.timeout)
