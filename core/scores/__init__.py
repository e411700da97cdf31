"""Scoring pictures against the truth, and photos against each other."""
