"""What every analysis returns, and the files, pictures and pages that are made from it.

A result is a list of sections (`sections.py`). The writers know only those sections, so they serve every method.
Names of columns and sites come from users, and every writer keeps them as plain text.
"""
