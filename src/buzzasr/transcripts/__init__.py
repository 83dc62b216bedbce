"""Timed text, and the file formats that hold it."""
