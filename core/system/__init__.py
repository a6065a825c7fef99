"""Mull on this machine: its flags, its folder, its log, and the small files that it keeps."""
