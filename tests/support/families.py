"""Options of `make_model` for a tiny model of each family, with heads of a size that GPU kernels take."""

import torch
from helpers import make_model
from transformers import AutoConfig, AutoModelForImageTextToText

WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.05}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
# Each with whether it takes variable-length attention.
FAMILIES = {
    "llama": (WIDE, True),
    "qwen2": (WIDE, True),
    "qwen3": (WIDE, True),
    "mistral": (WIDE | {"sliding_window": 16}, True),
    "olmo3": (WIDE | WINDOWED, True),
    "granite": (WIDE | {"logits_scaling": 4.0, "attention_multiplier": 0.2}, True),
    "gemma2": (WIDE | WINDOWED | {"final_logit_softcapping": 2.0}, False),
    "gemma3_text": (WIDE | WINDOWED, True),
    "gemma4_text": (
        WIDE | WINDOWED | {"global_head_dim": 64, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 16},
        True,
    ),
    "qwen3_moe": (WIDE | EXPERTS | {"num_experts": 4}, True),
    "mixtral": (WIDE | {"num_experts_per_tok": 2, "num_local_experts": 4}, True),
    "nemotron_h": (
        WIDE
        | EXPERTS
        | MAMBA
        | {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3, "tie_word_embeddings": False}
        | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32},
        True,
    ),
    "lfm2": (WIDE | {"layer_types": ["conv", "full_attention"]}, True),
    "gpt_oss": (
        WIDE | WINDOWED | {"num_experts_per_tok": 2, "num_local_experts": 4, "tie_word_embeddings": False},
        False,
    ),
    "qwen3_5_text": (
        WIDE
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        True,
    ),
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each with its text model, and its tower.
MULTIMODAL = {
    "qwen3_5": (
        "qwen3_5_text",
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128},
    ),
    "gemma3": ("gemma3_text", TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "mistral3": ("mistral", TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 32}),
}


def make_family(kind, folder="model", **options):
    if kind in FAMILIES:
        return make_model(folder, kind, **FAMILIES[kind][0] | options)
    text, tower = MULTIMODAL[kind]
    text_config = AutoConfig.from_pretrained(make_family(text, folder)).to_dict() | {"architectures": None}
    config = AutoConfig.for_model(kind, text_config=text_config, vision_config=tower, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)
