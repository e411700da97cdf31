"""Where the cameras stood: read from a workspace or recovered from the photos, and loaded as views."""
