"""Running a long fit: checking that it fits in memory, limiting its threads, stopping and resuming it."""
