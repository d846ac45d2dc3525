"""Judges: a response and a rubric in, one verdict per criterion out."""
