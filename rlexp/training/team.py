"""One rank's part in several. A lone learner is a team of one, and then nothing here communicates."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rlexp.core.models import BroadcastLink
from rlexp.models.sequence_parallel import SequenceGroup
from rlexp.training import links, weights
from rlexp.training.shards import Shards

T = TypeVar("T")


def join(store: Any, meeting: BroadcastLink, rank: int, gpu: bool, timeout: float) -> None:
    """Sets up what accelerate expects of its launcher. Each rank sees only its own GPU."""
    size = meeting.receivers + 1
    wait = timedelta(seconds=timeout)
    links.stay_on_loopback(meeting.host)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", MASTER_ADDR=meeting.host)
    store = store or dist.TCPStore(meeting.host, meeting.port, timeout=wait)
    dist.init_process_group("nccl" if gpu else "gloo", store=store, rank=rank, world_size=size, timeout=wait)


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def leads() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def share(value: T) -> list[T]:
    """Every rank's value."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


@cache
def mesh(gpu: bool) -> Any:
    return dist.device_mesh.init_device_mesh("cuda" if gpu else "cpu", (size(),))


@cache
def sequence_group(ranks: int) -> SequenceGroup | None:
    """Neighbours, which are on one node where they can be."""
    return SequenceGroup(dist.new_subgroups(ranks)[0]) if ranks > 1 else None


def cut_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """This rank's share of a tensor that every rank has whole."""
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


class Entry(nn.Module):
    """DDP and FSDP act around one `forward`, and rlexp calls a model's body and head apart."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Spread:
    """A model on the team's ranks. All work on it goes through `run`."""

    def __init__(self, model: nn.Module, accelerator: Any, shards: Shards | None, bf16: bool) -> None:
        self.sharded = shards is not None
        self._entry: Any = Entry(model)
        self.replicated = size() > 1 and not shards and bool(weights.trained(model))
        if shards:
            policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False)
            shards.to_meta()
            for module in (*weights.layers(model, "backend.parallel=fsdp"), self._entry):
                fully_shard(module, mesh=mesh(accelerator.device.type == "cuda"), mp_policy=policy)
            shards.put_back()
        elif self.replicated:
            with warnings.catch_warnings(
                action="ignore", category=FutureWarning
            ):  # of an option that accelerate passes
                self._entry = accelerator.prepare_model(self._entry)

    def run(self, work: Callable[[], T], averages: bool = True) -> T:
        """Gradients are averaged over the ranks: under DDP only in the backward pass of work that `averages`."""
        if not torch.is_grad_enabled() and not self.sharded:
            return work()
        with self._entry.no_sync() if self.replicated and not averages else nullcontext():
            result = self._entry(work)
        if self.sharded and not torch.is_grad_enabled():
            self._entry.reshard()
        return result
