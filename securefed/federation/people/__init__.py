"""How a site keeps any combination of its answers from singling out a few of the people in its table."""
