"""A simulated camera: random, repeatable changes of exposure, colour and tone."""
