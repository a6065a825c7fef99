"""Triton kernels for NVIDIA and AMD GPUs, over the weights as `layout.py` lays them out."""
