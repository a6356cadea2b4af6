"""From covariances and square roots to canonical factors, and back."""
