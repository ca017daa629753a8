"""The layers that the model families share. They touch tensors only through the backend and the ranks."""
