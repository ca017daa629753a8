"""Speculative decoding, and the drafters that propose tokens for it."""
