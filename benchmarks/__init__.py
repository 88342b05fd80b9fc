"""Speed of fedpoint beside its peers. Run `python -m benchmarks --help`."""
