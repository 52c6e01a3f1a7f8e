"""Reading a dataset's items: what is fixed in them, what is random, and when they change."""
