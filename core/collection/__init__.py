"""Finding the photos of a folder or a COLMAP workspace."""
