"""Bundles, and scoring with them."""
