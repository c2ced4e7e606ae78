# Gemma 4 E2B, instruction-tuned. Its towers stay frozen.
name: google/gemma-4-E2B-it
