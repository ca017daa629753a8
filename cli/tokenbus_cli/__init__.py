"""The command line, and the supervisor behind `tokenbus serve`."""
