"""From a list of columns in plain words to typed values, each with how sure the model was of it."""
