"""The models that a user can choose from: those recommended, those on disk, and those on their way."""
