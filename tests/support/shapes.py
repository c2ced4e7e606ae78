"""Real models' shapes, as in each one's own config.json, with no weights."""

from pathlib import Path

from helpers import TEMPLATE, make_model, write
from transformers import AutoConfig

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
TIED = {"tie_word_embeddings": True}
MIXTURE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# Each one's type, sizes, vocabulary, context and further options.
MODELS = {
    "135m": ("llama", (576, 1536, 30, 9, 3), 49152, 8192, TIED),
    "1.5b": ("qwen2", (1536, 8960, 28, 12, 2), 151936, 32768, TIED),
    "r1-1.5b": ("qwen2", (1536, 8960, 28, 12, 2), 151936, 131072, {}),
    "4b": ("qwen3", (2560, 9728, 36, 32, 8), 151936, 40960, TIED | {"head_dim": 128}),
    "7b": ("qwen2", (3584, 18944, 28, 28, 4), 152064, 32768, {}),
    "llama-8b": ("llama", (4096, 14336, 32, 32, 8), 128256, 131072, {}),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8), 151936, 40960, {"head_dim": 128}),
    "r1-14b": ("qwen2", (5120, 13824, 48, 40, 8), 152064, 131072, {}),
    "30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4), 151936, 40960, MIXTURE),
    "32b": ("qwen3", (5120, 25600, 64, 64, 8), 151936, 40960, {"head_dim": 128}),
}
THINKS = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"


def shaped(size):
    """As an override. The 4B has a template that thinks."""
    kind, sizes, vocabulary, context, more = MODELS[size]
    folder = make_model(Path(size).absolute())
    options = dict(zip(KEYS, sizes, strict=True)) | {"vocab_size": vocabulary, "max_position_embeddings": context}
    AutoConfig.for_model(kind, **options, **more).save_pretrained(folder)
    if size == "4b":
        write(f"{folder}/chat_template.jinja", THINKS)
    return f"model.name={folder}"
