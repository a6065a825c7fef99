"""Thin translators between people or programs and the core."""
