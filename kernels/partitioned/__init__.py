"""The stages of a partitioned fit that visit every row: routing to cells, and finding halo candidates."""
