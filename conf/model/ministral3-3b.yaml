# Ministral 3 3B, instruction-tuned. It is trained from a copy in bf16.
name: mistralai/Ministral-3-3B-Instruct-2512
