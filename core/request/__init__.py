"""The words that all packages share: requests, their settings, events and errors."""
