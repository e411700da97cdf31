"""A video as a collection of photos: its sharp frames, evenly spread over the camera's way."""
