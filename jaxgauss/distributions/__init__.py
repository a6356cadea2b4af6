"""Gaussians and what is built from them."""
