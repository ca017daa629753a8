"""KV blocks that outlive a scheduler, go to other groups and go to disk. All copies run beside the steps."""
