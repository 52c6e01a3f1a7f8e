"""Steps that move pixels: crops, flips, resizing and warps."""
