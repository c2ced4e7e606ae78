# Gemma 3 4B, instruction-tuned. Gated: it needs HF_TOKEN.
name: google/gemma-3-4b-it
