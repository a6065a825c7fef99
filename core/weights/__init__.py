"""Find, download and read model files."""
