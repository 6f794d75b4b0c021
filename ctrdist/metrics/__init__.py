"""Metrics from sums of a fixed size, which add up over any number of rows and workers."""
