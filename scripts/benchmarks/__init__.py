"""The suites of benchmark.py. Each yields (table title, row)."""
