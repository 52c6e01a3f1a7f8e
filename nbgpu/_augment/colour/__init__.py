"""Steps that change each pixel's value: conversions, colour and grey."""
