"""The arithmetic under a model: Numba kernels for the CPU, and their plain PyTorch twins for every device."""
