"""The words that all rooms share: requests, their settings, events and errors."""
