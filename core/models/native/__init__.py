"""Read, check and run a model of a known family on Mull's own code."""
