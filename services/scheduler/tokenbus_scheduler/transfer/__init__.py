"""Moving KV blocks: fetches from other groups and from disk, and handing sequences over."""
