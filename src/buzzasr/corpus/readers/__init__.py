"""One reader for each corpus format. `detection.read_corpus` selects among them."""
