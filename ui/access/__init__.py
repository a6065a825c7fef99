"""Who may ask what of the server. Every request passes `authentication.py`, and gets an owner or is refused."""
