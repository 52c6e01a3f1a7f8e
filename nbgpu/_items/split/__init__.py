"""Ways of splitting the reading of an item at its first random draw."""
