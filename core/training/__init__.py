"""Training the harmonizing network: data, losses, steps and what a run leaves on disk."""
