"""From data to Gaussians."""
