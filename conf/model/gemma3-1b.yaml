# Gemma 3 1B, instruction-tuned. Gated: it needs HF_TOKEN.
name: google/gemma-3-1b-it
