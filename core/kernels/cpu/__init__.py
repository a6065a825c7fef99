"""Numba kernels. Weights stay quantized; activations are float32."""
