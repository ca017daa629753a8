"""Recording what a scheduler is told and what it decides, and replaying that record."""
