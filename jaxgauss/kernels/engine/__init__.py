"""Running a kernel over a batch: tiles, derivatives, cores and shards."""
