"""A model as the learner holds it: loaded, with what is not trained frozen."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from rlexp.core.errors import UserError
from rlexp.models.auto import has_tower
from rlexp.models.loading import load_weights
from rlexp.training.backend import Job


def load(job: Job, dtype: torch.dtype, device: str = "cpu") -> Any:
    options: dict[str, Any] = {} if device == "cpu" else {"device_map": device}
    if job.trainer.qlora:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        options = {"device_map": device, "quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}
    model = load_weights(job.model, dtype, **options | job.trainer.trl.get("model_init_kwargs", {}))
    for tower in towers(model).values():
        for parameter in tower.parameters(recurse=False):
            parameter.requires_grad_(False)
    return model


def towers(model: Any) -> dict[str, nn.Module]:
    """The modules of a multimodal model that text never passes through."""
    if not has_tower(model.config):
        return {}
    text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {name: module for name, module in model.named_modules() if module not in text}


def experts(model: Any) -> list[nn.Module]:
    """The modules that stack the weights of a mixture's experts."""
    named = (module for name, module in model.get_decoder().named_modules() if name.endswith("experts"))
    return [module for module in named if any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))]


def cast_experts(model: Any) -> None:
    """Autocast passes over grouped products, which in fp32 run one expert at a time."""

    def forward(module: nn.Module, plain: Any, *args: Any, **kwargs: Any) -> Any:
        kept = dict(module._parameters)
        module._parameters.update({name: own.bfloat16() for name, own in kept.items() if own is not None})  # type: ignore[misc]
        try:
            return plain(*args, **kwargs)
        finally:
            module._parameters.update(kept)

    for module in experts(model):
        module.forward = partial(forward, module, module.forward)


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


def whole(tensor: Tensor) -> Tensor:
    """Of a sharded one, every rank must ask at the same time."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fingerprint(model: Any) -> str:
    """Of the starting weights, in a precision that every device loads them in. Devices quantize differently."""
    hashed = hashlib.blake2b(digest_size=8)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            hashed.update(whole(parameter.detach()).flatten()[:4096].bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()
