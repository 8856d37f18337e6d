"""Benchmark tasks: lm-evaluation-harness says what to ask and how to grade, and we score."""
