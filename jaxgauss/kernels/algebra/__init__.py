"""Linear algebra on a tile, with the batch on the last axis."""
