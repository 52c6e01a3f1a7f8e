"""Finishing kept items a batch at a time, for `preload`, `cache` and `prefetch` alike."""
