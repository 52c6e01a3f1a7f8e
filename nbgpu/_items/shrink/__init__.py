"""`preload(shrink=n)`: scaling images down once, and their masks with them."""
