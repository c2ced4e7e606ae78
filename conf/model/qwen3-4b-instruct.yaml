# Qwen3-4B-Instruct-2507, which does not think first.
name: Qwen/Qwen3-4B-Instruct-2507
