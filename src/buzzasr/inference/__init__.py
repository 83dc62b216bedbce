"""Speech recognition on any `Backend`, for `load`, `transcribe`, `evaluate` and the server. It imports no torch."""
