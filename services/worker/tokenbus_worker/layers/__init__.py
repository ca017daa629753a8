"""The layers that the model families share. A layer computes only through the backend and the parallel group."""
