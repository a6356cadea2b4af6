"""Kernels as machine code: loops in which each number is a vector over problems."""
