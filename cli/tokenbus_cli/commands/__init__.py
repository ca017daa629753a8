"""The subcommands of `tokenbus`."""
