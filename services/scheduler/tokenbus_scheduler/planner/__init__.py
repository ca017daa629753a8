"""Continuous batching: which tokens each worker group computes in its next step."""
