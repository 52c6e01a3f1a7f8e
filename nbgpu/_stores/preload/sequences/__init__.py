"""Token sequences: stored end to end, and padded on the device."""
