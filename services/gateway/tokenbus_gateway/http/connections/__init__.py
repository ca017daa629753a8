"""The layer below the HTTP application: the listening socket and its connections."""
