"""From one Gaussian to another."""
