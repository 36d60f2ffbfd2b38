"""Reductions over the rows of each cluster."""
