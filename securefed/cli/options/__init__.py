"""The command-line options that several commands share. Each is declared once, in a group: see groups.py."""
