"""From tokens to events: whole characters, thought and answer, stop strings."""
