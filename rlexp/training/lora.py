"""Which of a model's weights get LoRA adapters."""

from typing import Any

import torch
from peft import LoraConfig
from torch import nn

from rlexp.core.errors import UserError, suggest
from rlexp.training.trainer import Trainer
from rlexp.training.weights import experts, towers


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
    stacked = {name for module in experts(model) for name, own in module.named_parameters() if own.dim() == 3}
    return LoraConfig(
        r=trainer.lora_rank,
        lora_alpha=alpha,
        target_modules=trainer.lora_targets or "all-linear",
        target_parameters=None if trainer.lora_targets else sorted(stacked) or None,
        exclude_modules=_left_out(model, trainer) or None,
    )


def _left_out(model: Any, trainer: Trainer) -> list[str]:
    """Towers, and by default a Mamba layer's output, whose weight its kernels read past any adapter."""
    names = [name for name, module in towers(model).items() if isinstance(module, nn.Linear)]
    if not trainer.lora_targets:
        mixers = (name for name, module in model.named_modules() if "Mamba" in type(module).__name__)
        names += [f"{name}.out_proj" for name in mixers]
    return names
