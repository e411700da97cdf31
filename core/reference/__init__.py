"""Choosing the photo that the others will be made to match."""
