"""Benchmarks of the methods and of the step, on this model and device."""
