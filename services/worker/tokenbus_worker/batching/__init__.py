"""The state of the running sequences on the device, and the batches built from it."""
