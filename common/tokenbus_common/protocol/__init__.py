"""What clients ask for, and every message on the bus."""
