"""From bytes to pixels and frames: the one loader behind the page, the API and the command line."""
