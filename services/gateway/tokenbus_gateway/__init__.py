"""The gateway: clients, limits, and each open request with what was delivered of it."""
