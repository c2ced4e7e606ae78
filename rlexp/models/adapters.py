"""A starting model that is, or comes with, a PEFT adapter. Everything that loads weights gets the two merged."""

import json
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlexp.core.errors import UserError, describe, shorten
from rlexp.core.files import FORMAT, cache_folder
from rlexp.core.models import Model
from rlexp.core.seeds import digest
from rlexp.models.auto import auto_class, config_of

CONFIG = "adapter_config.json"
MERGE_SECONDS = 3600


@cache
def _hub_file(name: str, revision: str | None, file: str) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None  # the model itself then fails to load, and says why
    return Path(found) if found else None


def file_of(model: Model, file: str) -> Path | None:
    if not (os.path.isdir(model.name) or model.name.startswith((".", "/", "~"))):
        return _hub_file(model.name, model.revision, file)
    return path if (path := Path(model.name, file)).is_file() else None


def has_adapter(model: Model) -> bool:
    return file_of(model, CONFIG) is not None


def holder_of(model: Model, file: str = "config.json") -> Model:
    """The model itself, or the base of an adapter that was saved without that file."""
    if file_of(model, file) or not (config := file_of(model, CONFIG)):
        return model
    try:
        settings = json.loads(config.read_bytes())
    except ValueError as error:
        raise UserError(f"{config} is not valid JSON ({error}). Save the adapter again.") from None
    base = settings.get("base_model_name_or_path")
    if not base or base == model.name or (os.path.isabs(base) and not os.path.isdir(base)):
        raise UserError(
            f"model.name={model.name} is an adapter of {base!r}, which is not there. Mend that in {config}."
        )
    return holder_of(model.model_copy(update={"name": base, "revision": settings.get("revision")}), file)


def stamp(folder: str | Path) -> list[tuple[str, int, int]]:
    """What changes when the files of a model do. Empty for a hub id."""
    files = sorted(file for file in Path(folder).glob("*") if file.is_file())
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def merged(model: Model) -> Model:
    """As plain weights. Those of an adapter are merged once, into the cache."""
    if not has_adapter(model):
        return model
    base = holder_of(model)
    try:
        return cached_copy("merged", [model, base], lambda scratch: _merge(model, base, scratch))
    except (OSError, ValueError, RuntimeError, Timeout) as error:
        raise UserError(
            f"The adapter in model.name={model.name} cannot be merged into {base.name}: {shorten(describe(error))}\n"
            "Check that it was trained on that model, and that XDG_CACHE_HOME has room for a copy."
        ) from error


def cached_copy(kind: str, parts: list[Model], make: Callable[[Path], Path]) -> Model:
    """The first of the parts, in the folder that `make` has written inside a scratch folder, now or earlier."""
    files = [file_of(parts[0], name) for name in (CONFIG, "config.json")]  # on the hub, their paths name the commit
    folder = cache_folder(kind) / digest(FORMAT, *((own.name, own.revision, stamp(own.name)) for own in parts), *files)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock", timeout=MERGE_SECONDS):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                make(Path(scratch)).rename(folder)
    return parts[0].model_copy(update={"name": str(folder), "revision": None})


def _merge(model: Model, base: Model, scratch: Path) -> Path:
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = Path(model.name if os.path.isdir(model.name) else snapshot_download(model.name, revision=model.revision))
    if not any(folder.glob("adapter_model.*")):
        raise UserError(f"model.name={model.name} has {CONFIG}, but no adapter_model.safetensors. Copy it again.")
    if base == model:  # transformers would load the adapter too
        for file in (file for file in folder.iterdir() if not file.name.startswith("adapter_")):
            (scratch / file.name).symlink_to(file.absolute())
        base = model.model_copy(update={"name": str(scratch), "revision": None})
    network = auto_class(config_of(base)).from_pretrained(base.name, dtype=torch.float32, **base.hub_options)
    result = Path(tempfile.mkdtemp(dir=scratch))
    with_adapter(network, folder, base.name).merge_and_unload().save_pretrained(result)
    text_side = holder_of(model, "tokenizer_config.json")
    AutoTokenizer.from_pretrained(text_side.name, **text_side.hub_options).save_pretrained(result)
    return result


def with_adapter(network: Any, folder: Path, name: str) -> Any:
    """Refuses an adapter with weights for layers that the model lacks, which peft would pass over."""
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    adapted = PeftModel.from_pretrained(network, folder)
    known = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if unknown := sorted(key for key in load_peft_weights(str(folder)) if "lora_" in key and key not in known):
        raise UserError(f"{name} has no layer for the adapter's {unknown[0]}. Merge it with the tools that made it.")
    return adapted
