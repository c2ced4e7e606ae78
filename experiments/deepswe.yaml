# @package _global_
# DeepSWE-32B: an agent that mends repositories. On 64 GPUs. Not run at this scale.
defaults:
  - override /env: r2e_gym
  - override /agent: bash
  - override /sandbox: apptainer
model: {name: Qwen/Qwen3-32B}
env: {max_turns: 50, max_episode_tokens: 36864, concurrency: 64}
sampler: {max_tokens: 32768, tensor_parallel: 8, gpu_memory: 0.6, timeout: 7200}
agent: {timeout: 14400}
trainer:
  steps: 200
  tasks_per_step: 8
  group_size: 8
  lr: 1e-6
  schedule: constant
  warm_start: 0
  importance_cap: 0
  advantage: rloo
  normaliser: row_sum
  clip_high: 0.28
  mask_truncated: true
  gradient_checkpointing: true
eval: {temperature: 0}
backend: {gpus: 64, parallel: fsdp, sequence_parallel: 8, timeout: 14400}
runtime: {type: ray, workers: null}
