"""Decoding algorithms in NumPy: CTC beam search, n-best rescoring, forced alignment and word timestamps."""
