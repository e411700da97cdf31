"""Estimating one bilateral grid per photo, so that all photos agree with a reference."""
