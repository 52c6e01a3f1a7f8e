"""`%gpu` and `%%gpu`."""
