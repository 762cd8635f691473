"""Runs requests that come and go. The scheduler touches no device, the runner no text, and the core joins them."""
