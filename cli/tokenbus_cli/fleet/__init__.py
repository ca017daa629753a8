"""Running the models of a config file, and following its changes."""
