"""The measurements behind the figures in the docs. Each is run as `python -m benchmarks.NAME`."""
