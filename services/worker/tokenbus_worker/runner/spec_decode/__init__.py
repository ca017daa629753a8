"""Speculation, and the drafters that guess tokens for it."""
