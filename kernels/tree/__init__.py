"""The stages of the tree index."""
