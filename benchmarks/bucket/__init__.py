"""Training straight from a bucket: `python -m benchmarks.bucket`."""
