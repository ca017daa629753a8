"""The scheduler: the queue, the roster, and the block allocator of every worker group."""
