"""The CPU back end, compiled by Numba."""
