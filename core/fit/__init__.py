"""Fitting a scene to posed photos."""
