"""Models, algorithms and file formats, one subpackage per subject."""
