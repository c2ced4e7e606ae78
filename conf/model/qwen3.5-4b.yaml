# Qwen3.5-4B. Its vision tower stays frozen.
name: Qwen/Qwen3.5-4B
