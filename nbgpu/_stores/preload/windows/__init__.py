"""Items that are windows over a series: the series is kept, and batches are gathered from it."""
