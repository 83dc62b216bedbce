"""Estimate, prune and query a character n-gram language model."""
