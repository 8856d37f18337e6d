"""Perplexity (slice -> protocol -> windows -> scorer -> result), and overlap with training data."""
