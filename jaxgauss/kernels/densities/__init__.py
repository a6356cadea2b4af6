"""Scoring, whitening and drawing points."""
