"""Giving a scene the look of a photo, by changing its Gaussians' colours."""
