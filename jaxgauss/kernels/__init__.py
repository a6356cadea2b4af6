"""The mathematics of one problem, with its derivative rules."""
