"""Training speed beside TRL. `python -m benchmarks.speed --help` has the options."""
