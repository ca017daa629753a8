"""From an open device to a warm model runner."""
