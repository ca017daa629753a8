"""The ZeroMQ bus: its two ends, heartbeats, keys, and the loop that every service runs in."""
