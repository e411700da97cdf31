"""The `chroma` and `wild3r` programs: arguments in, formatted results out."""
