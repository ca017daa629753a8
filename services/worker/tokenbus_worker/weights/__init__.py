"""Where weights come from, and the small forms that they may have."""
