"""One turn from the question to the stored reply, for the page, `mull ask` and the bench alike."""
