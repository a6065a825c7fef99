"""The engine over another server that speaks OpenAI's chat protocol."""
