"""The scheduler: the waiting queue, the cluster's membership, and the block allocator of every worker group."""
