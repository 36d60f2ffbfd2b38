"""The stages of the dense index."""
