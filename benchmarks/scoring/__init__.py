"""Perplexity's speed and memory. Run `python -m benchmarks.scoring --help` in the checkout."""
