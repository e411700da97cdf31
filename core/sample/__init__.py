"""A small picture set that the project draws itself, for the demo and for tests."""
