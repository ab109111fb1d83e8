"""Ways to move the parties' messages. A transport moves bytes, has no keys, and need not be trusted."""
