"""Triton kernels for NVIDIA and AMD cards, over the weights as `packing.py` lays them out."""
