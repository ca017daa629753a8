"""The ways to reach a server: OpenAI-compatible HTTP, and the SDK port."""
