"""Serving other people: what a server allows, who may sign in, and publishing a Space."""
