"""Pictures of a scene: through any camera, or along a path."""
