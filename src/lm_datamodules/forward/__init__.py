"""Calling any language model, and its token losses. Nothing here imports Lightning."""
