# Gemma 4 E4B, instruction-tuned. Its towers stay frozen.
name: google/gemma-4-E4B-it
