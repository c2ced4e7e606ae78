"""The local sampler with a copy of the model: for a learner in other processes, which sends files, or for none."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rlexp.core.models import Weights
from rlexp.models.compute import compute
from rlexp.models.loading import load_frozen
from rlexp.models.local import LocalSampler
from rlexp.models.network import Network
from rlexp.models.settings import LocalOptions

TO_LOWER = "the size of the model, or use sampler=vllm"


class ReplicaSampler(LocalSampler):
    _folder: Path
    _model: Any

    @classmethod
    async def open(cls, settings: LocalOptions, weights: Weights, folder: Path) -> "ReplicaSampler":
        sampler = cls(settings, weights)
        sampler._folder = folder
        if weights.source:
            await weights.source.write(folder, as_loaded=True)
        sampler._weights = replace(weights, handle=await compute(lambda: sampler._load(weights), "loading", TO_LOWER))
        return sampler

    async def pause(self) -> None:
        """It samples on through the update."""

    async def resume(self, weights: Weights) -> None:
        assert weights.source
        await weights.source.write(self._folder, as_loaded=True)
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
        for file in self._folder.glob("*.safetensors"):
            for name, tensor in load_file(file).items():
                parameters[name].copy_(tensor)
