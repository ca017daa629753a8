"""Starting services as processes, and keeping them alive."""
