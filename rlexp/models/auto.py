"""Which of transformers' classes loads a model, and what its config says of its family."""

from typing import Any

from rlexp.core.models import Model


def config_of(model: Model) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model.name, **model.hub_options)


def auto_class(config: Any, whole: bool = False) -> Any:
    """Of a multimodal checkpoint, it takes only the text model if it can, unless the `whole` is wanted."""
    import transformers

    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and (whole or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def has_tower(config: Any) -> bool:
    return config.get_text_config() is not config


def has_experts(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
