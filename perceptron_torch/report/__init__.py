"""Comparisons, tables and pictures."""
