# Qwen3.5-0.8B. Its vision tower stays frozen.
name: Qwen/Qwen3.5-0.8B
