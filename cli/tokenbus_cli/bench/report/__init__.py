"""The results as a table, a plot and JSON."""
