"""Which LoRA adapter is in which slot of a worker group, and the sequences that wait for one."""
