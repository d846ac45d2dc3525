"""Recipes, with one overlay per defense under `defenses/`."""
