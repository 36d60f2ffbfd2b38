"""Conversion and validation of the arrays, tables and arguments that users pass."""
