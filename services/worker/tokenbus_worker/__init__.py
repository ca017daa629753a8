"""The worker: weights, KV memory and sampling on one device."""
