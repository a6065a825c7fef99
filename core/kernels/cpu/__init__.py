"""Numba kernels. Weights stay packed; activations are float32."""
