"""Arrays in, arrays out: arithmetic, tiling, routes and derivative rules."""
