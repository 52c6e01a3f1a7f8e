"""The fixes: ways of feeding a device faster."""
