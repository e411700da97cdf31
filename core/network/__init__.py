"""The CHROMA network: a transformer that predicts each photo's bilateral grid from a reference."""
