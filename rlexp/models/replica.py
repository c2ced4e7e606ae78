"""The local sampler with a copy of the model: for a learner in other processes, which sends files, or for none."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rlexp.core.models import Model, Weights
from rlexp.models.adapters import merged
from rlexp.models.chat import unloadable
from rlexp.models.compute import compute
from rlexp.models.local import LocalSampler
from rlexp.models.network import Network
from rlexp.models.settings import LocalOptions

TO_LOWER = "the size of the model, or use sampler=vllm"


def load_weights(model: Model, dtype: torch.dtype, **options: Any) -> Any:
    """On the CPU, with any adapter merged into them."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = merged(model)
    try:
        return AutoModelForCausalLM.from_pretrained(model.name, dtype=dtype, **model.hub_options | options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise unloadable(model, error) from error


def load_frozen(model: Model, bf16: bool, gpu: bool) -> Any:
    loaded = load_weights(model, torch.bfloat16 if bf16 else torch.float32)
    return loaded.to("cuda" if gpu and torch.cuda.is_available() else "cpu")


class ReplicaSampler(LocalSampler):
    _folder: Path
    _model: Any

    @classmethod
    async def open(cls, settings: LocalOptions, weights: Weights, folder: Path) -> "ReplicaSampler":
        sampler = cls(settings, weights)
        sampler._folder = folder
        if weights.source:
            await weights.source.write(folder)
        sampler._weights = replace(weights, handle=await compute(lambda: sampler._load(weights), "loading", TO_LOWER))
        return sampler

    async def pause(self) -> None:
        """It samples on through the update."""

    async def resume(self, weights: Weights) -> None:
        assert weights.source
        await weights.source.write(self._folder)
        await self._halt()
        await compute(self._refresh, "loading", TO_LOWER)
        await super().resume(replace(weights, handle=self._weights.handle))

    async def close(self) -> None:
        await super().close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, weights: Weights) -> Network:
        base = load_frozen(weights.model, weights.bf16, gpu=bool(weights.places[0].gpus))
        self._model = base
        if weights.lora_rank:
            from peft import PeftModel

            self._model = PeftModel.from_pretrained(base, str(self._folder))
        if weights.source:
            self._refresh()
        return Network(base, weights.bf16)

    @torch.no_grad()
    def _refresh(self) -> None:
        parameters = {name.replace(".default", ""): parameter for name, parameter in self._model.named_parameters()}
        (file,) = self._folder.glob("*model.safetensors")
        for name, tensor in load_file(file).items():
            parameters[name].copy_(tensor)
