"""The parts that the families are built from. Each works over any `Backend`."""
