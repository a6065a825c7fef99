"""Whisper, which writes down speech."""
