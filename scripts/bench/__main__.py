"""Runs one of the benchmarks: `python scripts/bench NAME`. Without a name, it lists them."""

from harness import main

main()
