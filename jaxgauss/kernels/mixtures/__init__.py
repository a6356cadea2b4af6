"""EM's pass over the rows."""
