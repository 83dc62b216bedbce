"""File, logging, hub and concurrency utilities that every package shares."""
