"""A model's weights: loaded, given adapters, put in a checkpoint, and exported."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlexp.core.errors import UserError, shorten, suggest
from rlexp.models.adapters import with_adapter
from rlexp.models.chat import load_tokenizer
from rlexp.models.replica import load_weights
from rlexp.training.backend import Job
from rlexp.training.trainer import Trainer

FILE = "learner.pt"


def load_options(job: Job) -> dict[str, Any]:
    return job.model.hub_options | job.trainer.trl.get("model_init_kwargs", {})


def load(job: Job, dtype: torch.dtype) -> Any:
    return load_weights(job.model, dtype, **job.trainer.trl.get("model_init_kwargs", {}))


def lora_config(model: Any, trainer: Trainer) -> LoraConfig | None:
    if not trainer.lora_rank:
        return None
    names = [name for name, module in model.named_modules() if getattr(module, "weight", torch.empty(0)).dim() == 2]
    for target in trainer.lora_targets:  # peft objects only if none of them matches
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = {name.rpartition(".")[2] for name in names}
            raise UserError(f"trainer.lora_targets: the model has no layer {target}. {suggest(target, known)}")
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        chosen = any(f".{name}".endswith(f".{target}") for target in trainer.lora_targets)
        if chosen and module in ends and ends[0].weight is ends[1].weight:  # merging one would change the other
            raise UserError(
                f"trainer.lora_targets: this model ties its embedding to its head, so {name} cannot have an "
                "adapter of its own. Leave it out, or train all weights."
            )
    alpha = trainer.lora_alpha or 2 * trainer.lora_rank
    return LoraConfig(r=trainer.lora_rank, lora_alpha=alpha, target_modules=trainer.lora_targets or "all-linear")


def recompute_layers(model: Any) -> None:
    """transformers' own switch acts only in training mode, which would also switch dropout on."""

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        return checkpoint(partial(plain, **kwargs), *args, use_reentrant=False)

    for layer in layers(model, "trainer.gradient_checkpointing"):
        layer.forward = partial(forward, layer.forward)


def layers(model: Any, setting: str) -> list[Any]:
    if found := [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        return found
    raise UserError(f"This model's layers do not support {setting}. Leave it out.")


def trained(model: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def fingerprint(model: Any) -> str:
    """Of the starting weights, in a precision that every device loads them in."""
    hashed = hashlib.blake2b(digest_size=8)
    for parameter in model.parameters():
        hashed.update(parameter.detach().flatten()[:4096].bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()


def read(folder: Path, start: str | None = None) -> dict[str, Any]:
    """A checkpoint. Its tensors are whole, however many ranks wrote it. `start` must match, if it is given."""
    try:
        state = torch.load(folder / FILE, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged file can raise nearly anything
        cause = shorten(str(error), 100)
        raise UserError(f"{folder / FILE} cannot be read ({cause}). Restore it, or start a new run.") from error
    if start and state["start"] != start:
        raise UserError(
            "The model has changed since this run started, and its adapters or KL term build on it. "
            "Restore that model, or start a new run."
        )
    return state


def write_for_sampler(model: Any, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if lora := getattr(model, "peft_config", None):
        lora["default"].save_pretrained(folder)
        save_file(
            {name.replace(".default", ""): t for name, t in tensors.items()}, folder / "adapter_model.safetensors"
        )
    else:
        save_file(tensors, folder / "model.safetensors")


def export(model: Any, job: Job, folder: Path) -> None:
    if job.trainer.lora_rank:
        model = model.float().merge_and_unload()  # in bf16, merging would round a small update away
    model.config.use_cache = True  # the trainer switches it off, and generation would crawl
    model.save_pretrained(folder)
    load_tokenizer(job.model).save_pretrained(folder)


@torch.no_grad()
def export_checkpoint(job: Job, saved: Path, folder: Path) -> None:
    """On the CPU, with no optimizer or reference model."""
    model = load(job, torch.float32)
    state = read(saved, fingerprint(model) if job.trainer.lora_rank else None)
    if lora := lora_config(model, job.trainer):
        model = get_peft_model(model, lora)
    for name, parameter in trained(model).items():
        parameter.copy_(state["weights"][name])
    export(model, job, folder)


def merge_adapter(job: Job, folder: Path) -> None:
    """Turns a folder with a PEFT adapter into one with plain weights. Any other stays as it is."""
    if not (folder / "adapter_config.json").is_file():
        return
    model = with_adapter(load(job, torch.float32), folder, job.model.name)
    for file in folder.glob("adapter_*"):
        file.unlink()
    export(model, job, folder)
