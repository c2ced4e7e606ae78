# Nemotron 3 Nano 30B-A3B, a mixture of experts with Mamba layers.
name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
