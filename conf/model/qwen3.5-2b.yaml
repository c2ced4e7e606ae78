# Qwen3.5-2B. Its vision tower stays frozen.
name: Qwen/Qwen3.5-2B
