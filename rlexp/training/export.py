"""A learner's weights under the names of its starting checkpoint, for a sampler or as a finished model.

Everything goes one layer at a time, so that a sharded model is never whole on any rank.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.integrations import dequantize_bnb_weight
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rlexp.core.files import write_json
from rlexp.core.models import Model
from rlexp.models.adapters import file_of, with_adapter
from rlexp.models.auto import config_of
from rlexp.models.chat import load_tokenizer
from rlexp.models.loading import copy_processors, trainable
from rlexp.training import state, team, weights
from rlexp.training.backend import Job
from rlexp.training.lora import lora_config

Named = Iterable[tuple[str, Tensor]]
PEFT_PREFIX = "base_model.model."
ONE_FILE = "model.safetensors"
INDEX = f"{ONE_FILE}.index.json"
FILE_BYTES = 5e9


def _base(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def renamed(model: Any, tensors: Named) -> Iterator[tuple[str, Tensor]]:
    """transformers renames and fuses tensors as it loads them, and vLLM expects them as they were."""
    for _, layer in groupby(tensors, key=lambda named: re.sub(r"(\.\d+\.).*", r"\1", named[0])):
        yield from revert_weight_conversion(_base(model), dict(layer)).items()


def buffers(model: Any) -> dict[str, Tensor]:
    """Those that a checkpoint holds, such as a router's bias."""
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def write_tensors(model: Any, tensors: Named, folder: Path) -> None:
    """Every rank goes through the tensors, since it takes them all to gather one. The first rank writes."""
    if not team.leads():
        for _ in tensors:
            pass
        return
    most = FILE_BYTES
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        most = min(most, sum(parameter.numel() for parameter in model.parameters()) / team.size())  # of a shard, 1/4
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    total = 0
    for batch in _batches(tensors, most):
        save_file(batch, folder / f"{len(files)}.part", {"format": "pt"})
        files.append(list(batch))
        total += sum(tensor.nbytes for tensor in batch.values())
    places: dict[str, str] = {}
    for number, names in enumerate(files):
        file = f"model-{number + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else ONE_FILE
        (folder / f"{number}.part").replace(folder / file)
        places |= dict.fromkeys(names, file)
    if len(files) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _batches(tensors: Named, most_bytes: float) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > most_bytes:
            yield batch
            batch.clear()
            size = 0
        # A copy, since safetensors refuses tensors that share their memory.
        batch[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield batch


def write_adapter(model: Any, tensors: Named, folder: Path, as_loaded: bool) -> None:
    own: Named = [(name.replace(".default", "").removeprefix(PEFT_PREFIX), tensor) for name, tensor in tensors]
    if team.leads():
        model.peft_config["default"].save_pretrained(folder)
        named = own if as_loaded else renamed(model, _ungated_by_expert(_base(model), own))
        stored = {PEFT_PREFIX + name: tensor.cpu().contiguous() for name, tensor in named}
        save_file(stored, folder / "adapter_model.safetensors")


def _ungated_by_expert(model: Any, tensors: Named) -> Iterator[tuple[str, Tensor]]:
    """vLLM would cut the stacked adapter of experts without a gate in two, so each of those gets one of its own."""
    for name, tensor in tensors:
        path, _, matrix = name.removesuffix(".weight").rpartition(".")
        layer = model.get_submodule(path)
        if not (isinstance(layer, ParamWrapper) and hasattr(layer.get_base_layer(), "up_proj")):
            yield name, tensor
            continue
        count = layer.num_experts
        parts = tensor.chunk(count) if matrix == "lora_A" else tensor.unflatten(1, (-1, count)).unbind(2)
        for expert, part in enumerate(parts):
            yield f"{path.removesuffix('.base_layer')}.{expert}.{layer.parameter_name}.{matrix}.weight", part.clone()


@torch.no_grad()
def export(model: Any, job: Job, folder: Path) -> None:
    """In fp32, since in bf16 a merge would round a small update away."""
    source = trainable(job.model)
    write_tensors(model, _with_the_rest(_base(model), source), folder)
    if team.leads():
        _write_config(_base(model), source, folder)
        load_tokenizer(job.model).save_pretrained(folder)
        copy_processors(job.model, folder)


def _with_the_rest(model: Any, source: Model) -> Iterator[tuple[str, Tensor]]:
    """Also what the checkpoint has and the learner never loaded, such as a tower or a draft head."""
    stored = stored_tensors(source)
    written = set()
    for name, tensor in renamed(model, _merged(model, set(stored))):
        written |= {name, name.removeprefix(f"{model.base_model_prefix}.")}
        yield name, tensor
    if getattr(config_of(source), "quantization_config", None):  # the rest are then the scales of what was written
        return
    for name, file in stored.items():
        if name not in written:
            with safe_open(file, "pt") as opened:
                yield name, opened.get_tensor(name)


def stored_tensors(source: Model) -> dict[str, Path]:
    """The file of each of a checkpoint's tensors."""
    index = file_of(source, INDEX)
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [ONE_FILE]
    files = [file for name in names if (file := file_of(source, name))]
    return {name: file for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118


def _merged(model: Any, stored: set[str]) -> Iterator[tuple[str, Tensor]]:
    adapters = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            adapted = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
            adapters[id(adapted)].append(layer)
    seen = set()
    for path, parameter in model.named_parameters(remove_duplicate=False):
        name = path.replace(".base_layer", "")
        if "lora_" in name or (id(parameter) in seen and not _is_stored(model, name, parameter, stored)):
            continue
        seen.add(id(parameter))
        plain = weights.whole(parameter.detach()) if parameter.is_floating_point() else dequantize_bnb_weight(parameter)
        deltas = [_delta(layer) for layer in adapters[id(parameter)]]
        yield name, sum(deltas, plain.cpu().float())  # on the CPU, since vLLM may hold the rest of the GPU
    yield from ((name.replace(".base_layer", ""), buffer) for name, buffer in buffers(model).items())


def _is_stored(model: Any, name: str, parameter: Tensor, stored: set[str]) -> bool:
    """Some checkpoints hold a tied head a second time."""
    return all(own in stored for own, _ in renamed(model, [(name, torch.empty(parameter.shape, device="meta"))]))


def _delta(layer: Any) -> Tensor:
    """On the CPU. Of the frozen weights, PEFT reads only the type and the device."""
    wholes = {}
    for name, parameter in layer.named_parameters():
        own = weights.whole(parameter.detach()) if "lora_" in name else torch.zeros(()).expand(parameter.shape)
        wholes[f"model.{name}"] = own.cpu().float()
    return torch.func.functional_call(team.Entry(layer), wholes, (lambda: layer.get_delta_weight("default"),))


def _write_config(model: Any, source: Model, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    if type(whole := config_of(source)) is not type(config) and type(whole.get_text_config()) is type(config):
        whole.text_config = config
        config = whole
    else:
        config.architectures = [type(model).__name__]
    for own in (config, config.get_text_config()):
        own.dtype = torch.float32
        vars(own).pop("quantization_config", None)
    config.get_text_config().use_cache = True  # the trainer switches it off, and generation would crawl
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def export_checkpoint(job: Job, saved: Path, folder: Path, as_adapter: bool) -> None:
    """On the CPU, with no optimizer or reference model."""
    model = weights.load(job, torch.float32)
    checkpoint = state.read(saved, weights.fingerprint(model) if job.trainer.lora_rank else None)
    if lora := lora_config(model, job.trainer):
        model = get_peft_model(model, lora)
    state.load_trained(model, checkpoint, saved)
    if not as_adapter:
        return export(model, job, folder)
    write_adapter(model, ((name, own.detach()) for name, own in weights.trained(model).items()), folder, as_loaded=True)
    load_tokenizer(job.model).save_pretrained(folder)


def merge_adapter(job: Job, folder: Path) -> None:
    """Turns a folder with a PEFT adapter into one with plain weights. Any other stays as it is."""
    if not (folder / "adapter_config.json").is_file():
        return
    model = with_adapter(weights.load(job, torch.float32), folder, job.model.name)
    for file in folder.glob("adapter_*"):
        file.unlink()
    export(model.merge_and_unload(), job, folder)
