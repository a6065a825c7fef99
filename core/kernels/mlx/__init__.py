"""The backend for Apple's GPU, built from MLX's own operations."""
