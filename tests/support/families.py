"""Options of `make_model` for a tiny model of each family, with heads of a size that GPU kernels take."""

WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.05}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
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
    "gpt_oss": (WIDE | WINDOWED | {"num_experts_per_tok": 2, "num_local_experts": 4}, False),
    "qwen3_5_text": (
        WIDE
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        False,
    ),
}
