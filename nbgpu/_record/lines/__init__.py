"""Finds the lines that hold the time, in the training thread and in workers. Linux only."""
