"""Perplexity on standard slices of text: slice -> windows -> scorer -> result."""
