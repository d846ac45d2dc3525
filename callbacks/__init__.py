"""The defenses and the observers."""
