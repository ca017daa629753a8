"""What the services share: the protocol, the bus, the model's files, settings and logging."""
