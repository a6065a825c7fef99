"""Chats as they are kept: a tree of turns in SQLite, with their media beside it."""
