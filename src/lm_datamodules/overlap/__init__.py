"""Finding tokens in the training data, and the steps that train on them."""
