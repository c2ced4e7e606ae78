# Qwen3-30B-A3B, a mixture of experts. It thinks first.
name: Qwen/Qwen3-30B-A3B
