"""`tune_step`: the search for the fastest way to run a step, and the step that it returns."""
