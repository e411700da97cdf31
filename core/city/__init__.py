"""A procedural city, path-traced under many lights: training data with exact ground truth."""
