"""An HTTP server for one or more models, with OpenAI's transcription API."""
