"""The gateway's face for HTTP clients."""
