# gpt-oss-20b, a mixture of experts. It is trained from a copy in bf16.
name: openai/gpt-oss-20b
