"""Text normalization, scripts and languages."""
