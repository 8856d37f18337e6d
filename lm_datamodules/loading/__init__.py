"""From rows to batches: their order, each rank's share, and the tensors."""
