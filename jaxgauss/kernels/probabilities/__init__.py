"""The probability of a box."""
