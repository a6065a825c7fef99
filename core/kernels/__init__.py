"""Operations, the graphs that are recorded of them, and the backends that run those."""
