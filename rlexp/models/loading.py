"""Loads a starting model's weights, whatever its family and however it was stored."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp.core.models import Model
from rlexp.models.adapters import cached_copy, file_of, holder_of, merged
from rlexp.models.auto import auto_class, config_of

if TYPE_CHECKING:
    import torch

# Ways of storing weights that no gradient passes through, and that transformers can undo.
UNDONE = ("mxfp4", "fp8")
# What a multimodal model needs beside its weights and its tokenizer.
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def load_weights(model: Model, dtype: "torch.dtype", **options: Any) -> Any:
    """With any adapter merged into them. By default, on the CPU."""
    from transformers.utils import logging

    from rlexp.models.chat import unloadable

    logging.disable_progress_bar()
    # On a GPU, transformers would download kernels from the Hub and run them, and fail where it cannot reach it.
    options = {"use_kernels": False} | options
    try:
        model = trainable(model)
        return auto_class(config_of(model)).from_pretrained(model.name, dtype=dtype, **model.hub_options | options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise unloadable(model, error) from error


def load_frozen(model: Model, bf16: bool, gpu: bool) -> Any:
    import torch

    loaded = load_weights(model, torch.bfloat16 if bf16 else torch.float32)
    return loaded.to("cuda" if gpu and torch.cuda.is_available() else "cpu")


def trainable(model: Model) -> Model:
    """As plain weights. Those in MXFP4 or FP8 are written out in bf16 once, into the cache."""
    model = merged(model)
    quantization = getattr(config_of(model), "quantization_config", None) or {}
    if quantization.get("quant_method") not in UNDONE:
        return model
    return cached_copy("dequantized", [model], lambda folder: _dequantize(model, quantization, folder))


def _dequantize(model: Model, quantization: dict[str, Any], folder: Path) -> Path:
    import torch
    from transformers import AutoTokenizer
    from transformers.quantizers import AutoQuantizationConfig

    undoing = AutoQuantizationConfig.from_dict(quantization | {"dequantize": True})
    options = {"dtype": torch.bfloat16, "quantization_config": undoing, **model.hub_options}
    auto_class(config_of(model), whole=True).from_pretrained(model.name, **options).save_pretrained(folder / "plain")
    AutoTokenizer.from_pretrained(model.name, **model.hub_options).save_pretrained(folder / "plain")
    copy_processors(model, folder / "plain")
    return folder / "plain"


def copy_processors(model: Model, folder: Path) -> None:
    for name in PROCESSORS:
        if file := file_of(holder_of(model), name):
            (folder / name).write_bytes(file.read_bytes())
