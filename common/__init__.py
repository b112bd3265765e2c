"""Plumbing that knows no algorithm and imports neither JAX nor torch."""
