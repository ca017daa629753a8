"""Which members are on the bus, and their load."""
