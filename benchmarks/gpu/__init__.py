"""`make gpu-check`: the GPU path's tests and timed loads, in parts with deadlines, and one report of them all."""
