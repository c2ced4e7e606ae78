"""The `backend` config group. Importing it does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rlexp.core.errors import UserError
from rlexp.core.models import Learner, Model
from rlexp.core.options import Derived, Options, Processes
from rlexp.core.placement import Cluster
from rlexp.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a learner needs to know of its run."""

    model: Model
    trainer: Trainer
    temperature: float
    seed: int
    # Whether the sampler's logprobs may differ from the learner's by more than rounding.
    off_policy: bool = False
    # The tokens of the longest prompt and reply that the settings allow, for a learner to try before step 1.
    longest: tuple[int, int] | None = None
    # The tokens whose activations are worth keeping from sampling, and the memory that the run does not need.
    kept_tokens: int = 0
    spare_bytes: float = 0
    # The bytes of the weights, their gradient and the optimizer's state, on one rank.
    state_bytes: int = 0
    # Of a fork: where its schedule starts. Its parent may have made another number of updates a step.
    updates_done: int | None = None


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What `rlexp list backends` says of one."""

    ran_against: Sequence[str]
    # Its features that rlexp does not use.
    unused: Sequence[str]
    # Until it has really trained a model.
    experimental: bool = True


class Backend(Options):
    timeout: PositiveFloat = 3600
    """Seconds that loading the model, one update or one save may take."""
    gpus: NonNegativeInt | None = None
    """GPUs to train on, with a rank on each. By default one, if there is any; none for a hosted back end."""

    evidence: ClassVar[Evidence | None] = None
    # The name of the one sampler that goes with it. None takes any that has weights of its own, or shares ours.
    sampler: ClassVar[str | None] = None
    # Whether it trains on someone else's devices.
    hosted: ClassVar[bool] = False
    # Whether rlexp loads the model itself, and so can estimate its memory.
    loads_model: ClassVar[bool] = False

    @property
    def is_tied_here(self) -> bool:
        """Whether it can only use the GPUs of the driver's machine."""
        return False

    def refusals(self, job: Job) -> dict[str, object]:
        """The settings that it cannot honour, each with a value that it can."""
        return {}

    def gpus_of(self, available: int) -> int:
        return min(1, available) if self.gpus is None else self.gpus

    def ranks_on(self, gpus: int) -> int:
        return gpus or 1

    def uses_bf16(self, on_gpu: bool) -> bool:
        return on_gpu

    def prepare(self) -> None:
        """Runs before anything else starts. Raises `UserError` if this back end cannot work here."""

    def check_checkpoint(self, checkpoint: Path) -> None:
        """Raises `UserError` if it cannot be read."""

    async def open(self, job: Job, cluster: Cluster) -> Learner:
        raise NotImplementedError

    async def export(self, job: Job, checkpoint: Path, folder: Path) -> None:
        """Writes a checkpoint as plain weights, with the tokenizer."""
        raise NotImplementedError

    async def export_adapter(self, job: Job, checkpoint: Path, folder: Path) -> None:
        """Writes the checkpoint of a run with LoRA as a PEFT adapter, with the tokenizer."""
        raise UserError("This back end exports only whole models. Leave out adapter=true.")


class TrlSettings(Backend):
    """Those of `backend=trl`."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on a GPU that has it. Trained weights and the optimizer stay in fp32."""
    parallel: Annotated[Literal["ddp", "fsdp"], Derived] = "ddp"
    """With several ranks, each holds the whole model (ddp), or a share of it and of the optimizer (fsdp)."""
    sequence_parallel: PositiveInt = 1
    """Under FSDP, the ranks that share each pack, for steps with few rows a rank or rows too long for one."""
    fused_head: bool = True
    """On a GPU in bf16, compute logprobs with TRL's fused kernel."""
    compile: bool = True
    """On a GPU in bf16, compile the layers of a dense model. It takes some time before the first step."""
    cpu_ranks: Processes = 1
    """Ranks when there is no GPU, to try a layout out."""
    keep_freed_memory: bool = True
    """On a CPU with glibc, reuse freed memory instead of returning it to the system."""
    reuse_activations: bool = True
    """On a CPU with the local sampler, keep what sampling computed for the update, as far as memory is to spare."""

    evidence: ClassVar = Evidence(
        ran_against=["TRL 1.20 on a CPU: real models, one rank and several. On one GPU, only random weights"],
        unused=["TRL's training loop, generation, reward calls and logging"],
        experimental=False,
    )

    loads_model: ClassVar[bool] = True

    def ranks_on(self, gpus: int) -> int:
        ranks = gpus or self.cpu_ranks
        if ranks % self.sequence_parallel:
            raise UserError(f"backend.sequence_parallel={self.sequence_parallel} must divide the {ranks} ranks.")
        return ranks

    def uses_bf16(self, on_gpu: bool) -> bool:
        return on_gpu if self.precision == "auto" else self.precision == "bf16"
