# Qwen3.5-9B. Its vision tower stays frozen.
name: Qwen/Qwen3.5-9B
