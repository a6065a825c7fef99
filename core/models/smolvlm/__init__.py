"""SmolVLM2: Llama's layers, a SigLIP vision tower and a pixel shuffle."""
