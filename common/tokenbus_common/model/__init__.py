"""Finding a model's files and reading what every service must know of it."""
