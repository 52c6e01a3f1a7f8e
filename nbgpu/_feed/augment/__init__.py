"""The common augmentations, run on the device for a whole batch, with a draw for each sample."""
