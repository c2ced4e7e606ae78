"""The learner's part of a checkpoint. It loads on any number of ranks, whatever number wrote it.

`learner.pt` has the whole state. In format 2, which FSDP writes, each sharded tensor is there only as a stand-in on
`meta`, and its numbers are in `shards/`, in the format of `torch.distributed.checkpoint`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.serialization import config as serialization

from rlexp.core.errors import UserError, shorten
from rlexp.core.files import WriteBehind
from rlexp.training import team, weights
from rlexp.training.backend import Job

if TYPE_CHECKING:
    from rlexp.training.trl_adapter import RowTrainer

FILE = "learner.pt"
SHARDS = "shards"
WHOLE_FORMAT = 1
SHARDED_FORMAT = 2


def save(trl: "RowTrainer", folder: Path) -> None:
    sharded: dict[str, Tensor] = {}

    def stored(key: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor.detach().cpu() if team.leads() else tensor
        sharded[key] = tensor.detach()
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    state = {
        "start": trl.start,
        "weights": weights.trained(trl.model),
        "optimizer": trl.optimizer.state_dict(),
        "schedule": trl.lr_scheduler.state_dict(),
    }
    state = _mapped(stored, state) | {"format": SHARDED_FORMAT if sharded else WHOLE_FORMAT}
    if sharded:
        with _plain_errors():
            dcp.save(sharded, checkpoint_id=folder / SHARDS)
    if team.leads():
        # Checksums take a third of the time, and torch never reads them.
        unchecked = serialization.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        with unchecked, WriteBehind(folder / FILE) as file:  # given a path, torch hides why a write failed
            torch.save(state, file)


def _mapped(change: Callable[[str, Tensor], Tensor], node: Any, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _mapped(change, value, f"{key}/{name}") for name, value in node.items()}
    return change(key, node) if isinstance(node, Tensor) else node


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps what a rank raised, such as a full disk, in a BaseException."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is only one process
            yield
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with _plain_errors():
            yield
    except Exception as error:  # a damaged file can raise nearly anything
        cause = shorten(str(error), 100)
        raise UserError(f"{path} cannot be read ({cause}). Restore it, or start a new run.") from error


def read(folder: Path, start: str | None = None) -> dict[str, Any]:
    """Without the numbers of its shards. `start` must match, if it is given."""
    with _reading(folder / FILE):
        state = torch.load(folder / FILE, map_location="cpu", weights_only=True, mmap=True)
    if (version := state.get("format", WHOLE_FORMAT)) > SHARDED_FORMAT:
        raise UserError(f"{folder} is a checkpoint of format {version}, from a newer rlexp. Upgrade rlexp.")
    if version == SHARDED_FORMAT:
        with _reading(folder / SHARDS):
            dcp.FileSystemReader(folder / SHARDS).read_metadata()
    if start and state["start"] != start:
        raise UserError(
            "The model has changed since this run started, and its adapters or KL term build on it. "
            "Restore that model, or start a new run."
        )
    return state


def _fill(folder: Path, pairs: dict[str, tuple[Tensor, Tensor]]) -> None:
    """Copies each saved tensor, or the shards that it stands for, into the other of its pair."""
    for saved, target in pairs.values():
        if not saved.is_meta:
            target.copy_(team.cut_like(saved, target))
    if sharded := {key: target for key, (saved, target) in pairs.items() if saved.is_meta}:
        with _reading(folder / SHARDS):
            dcp.load(sharded, checkpoint_id=folder / SHARDS)


@torch.no_grad()
def load_trained(model: Any, state: dict[str, Any], folder: Path) -> None:
    """An adapter that the checkpoint lacks stays as it starts, and then changes nothing."""
    pairs = {}
    for name, parameter in weights.trained(model).items():
        if name in state["weights"] or "lora_" not in name:
            pairs[f"/weights/{name}"] = state["weights"][name], parameter.detach()
    _fill(folder, pairs)


@torch.no_grad()
def load(trl: "RowTrainer", folder: Path, job: Job) -> None:
    state = read(folder, trl.start if job.trainer.lora_rank or job.trainer.kl else None)
    load_trained(trl.model, state, folder)
    trained = weights.trained(trl.model)
    saved_names = trl.in_optimizer_order(list(state["weights"]))
    places = {name: place for place, name in enumerate(trl.in_optimizer_order(list(trained)))}
    trl.optimizer.state.clear()  # or the moments would be held twice
    # By name, as format 1 also numbered the weights of towers. Those never had a gradient, and so have no moments.
    moved = {}
    pairs = {}
    for index, moments in state["optimizer"]["state"].items():
        parameter = trained[saved_names[index]]
        moved[places[saved_names[index]]] = own = dict(moments)
        for name, saved in moments.items():
            if isinstance(saved, Tensor):  # a copy, as the file is mapped and will be pruned
                is_moment = saved.shape == parameter.shape
                own[name] = torch.empty_like(parameter if is_moment else saved, dtype=saved.dtype, requires_grad=False)
                pairs[f"/optimizer/state/{index}/{name}"] = saved, own[name]
    _fill(folder, pairs)
    # The rate, the decay and the betas are the job's own, which a fork may have changed.
    trl.optimizer.load_state_dict({"state": moved, "param_groups": trl.optimizer.state_dict()["param_groups"]})
    trl.follow_schedule(state["schedule"]["last_epoch"] if job.updates_done is None else job.updates_done)
