"""Measurements that run outside the tests. Start each as `python -m benchmarks.NAME`."""
