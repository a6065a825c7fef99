"""Llama's layers, and the models that vary them: SmolLM2 and 3, Llama 3, Qwen2.5, and Qwen3 dense or with experts."""
