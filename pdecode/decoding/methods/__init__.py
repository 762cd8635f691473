"""A file for each method, and for the parts that only methods use."""
