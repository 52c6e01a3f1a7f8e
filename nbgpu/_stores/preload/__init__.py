"""Preloaded items: in a table on any device if they are alike, else packed in RAM."""
