"""Hooks, clocks and samplers that fill a plain-data recording."""
