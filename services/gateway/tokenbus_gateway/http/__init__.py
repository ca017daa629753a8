"""The HTTP frontend of the gateway."""
