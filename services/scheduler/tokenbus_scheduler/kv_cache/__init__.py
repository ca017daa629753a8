"""The block allocator: prefix caching, CPU offload and the state cache of hybrid models."""
