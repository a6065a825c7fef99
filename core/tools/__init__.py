"""What a model may call in a chat: the tools of MCP servers, and looking again at its own media."""
