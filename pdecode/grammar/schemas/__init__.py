"""JSON Schemas: read into one dialect, rewritten into what llguidance takes, and turned into a grammar of our own."""
