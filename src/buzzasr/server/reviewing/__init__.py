"""The `review` command: a page for correcting machine transcripts, and the storage behind it."""
