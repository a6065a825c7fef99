"""The prefix cache: snapshots of state, and what the vision tower saw."""
