"""The models under the local engine: our own Qwen3.5, and any other through transformers."""
