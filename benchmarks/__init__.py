"""Speed and cost measurements. Run them from the root of a clone; docs/benchmarks.md describes each."""
