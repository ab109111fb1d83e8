"""A site's table, read as people save it."""
