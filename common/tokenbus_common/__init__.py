"""What the services share: messages, the bus, the shell, settings and logging."""
