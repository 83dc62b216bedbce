"""Export models for other runtimes, and verify the exports in those runtimes."""
