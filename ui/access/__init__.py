"""Who may ask what of the server. Every request passes `gate.py`, which gives it an owner or refuses it."""
