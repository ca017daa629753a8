"""`tokenbus bench`: the load generator. `run.run_load` is the way in for scripts."""
