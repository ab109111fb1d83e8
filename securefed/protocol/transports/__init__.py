"""Ways to move the parties' bytes."""
