"""The lane primitives that stages are written in, and their lowering to each device."""
