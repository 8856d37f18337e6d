"""Finding test text in the training tokens."""
