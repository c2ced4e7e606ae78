"""An exported model in fewer bits than it was trained in."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlexp.core.files import write_text
from rlexp.core.models import Model
from rlexp.core.seeds import derive_seed
from rlexp.models.loading import trainable
from rlexp.training.export import INDEX, stored_tensors

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_AS_STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def rounded(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Up or down by lot, in proportion. RL moves most weights by less than bf16's step, which plain rounding undoes."""
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.copysign(torch.tensor(torch.inf), error).to(dtype))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < chance, other, nearest)


def cast(folder: Path, source: Model, name: str) -> str:
    """In place. With `auto`, each tensor gets the type that it has in the source. Returns the commonest one's name."""
    types, usual = _types_of(source) if name == "auto" else ({}, TYPES[name])
    total = 0
    for file in sorted(folder.glob("model*.safetensors")):
        tensors = load_file(file)
        for key, tensor in tensors.items():
            if tensor.is_floating_point() and (dtype := types.get(key, usual)) != tensor.dtype:
                # By its content, so that the two copies of a tied weight stay equal.
                generator = torch.Generator().manual_seed(derive_seed(tensor.flatten()[:64].tolist()) % 2**63)
                tensors[key] = rounded(tensor.float(), dtype, generator)
        total += sum(tensor.nbytes for tensor in tensors.values())
        save_file(tensors, folder / "cast.part", {"format": "pt"})
        (folder / "cast.part").replace(file)
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        write_text(folder / INDEX, json.dumps(index | {"metadata": {"total_size": total}}, indent=2))
    config = json.loads((folder / "config.json").read_bytes())
    for own in (config, config.get("text_config") or {}):
        own["dtype"] = str(usual).removeprefix("torch.")
    write_text(folder / "config.json", json.dumps(config, indent=2))
    return next(name for name, dtype in TYPES.items() if dtype == usual)


def _types_of(source: Model) -> tuple[dict[str, torch.dtype], torch.dtype]:
    types = {}
    sizes = dict.fromkeys(_AS_STORED.values(), 0)
    for name, file in stored_tensors(trainable(source)).items():
        with safe_open(file, "pt") as opened:
            stored = opened.get_slice(name)
            if dtype := _AS_STORED.get(stored.get_dtype()):
                types[name] = dtype
                sizes[dtype] += torch.Size(stored.get_shape()).numel()
    return types, max(sizes, key=sizes.__getitem__)
