"""The public functions: each validates its arguments, calls an algorithm and wraps the result."""
