"""HDBSCAN: build one hierarchy over an index, then extract any number of clusterings from it."""
