"""Qwen3.5: gated delta net, gated attention, experts and the vision tower, over any `Backend`."""
