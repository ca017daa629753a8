"""Writes llguidance grammars from JSON schemas, and compiles them."""
