"""The user's own augmentation, run on whole batches, with fresh parameters for each image."""
