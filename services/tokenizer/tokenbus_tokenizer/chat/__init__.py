"""Turns a chat into a prompt with the model's template, and says how the reply is to be constrained and parsed."""
