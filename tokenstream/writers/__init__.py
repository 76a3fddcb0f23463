"""Samples to shards. No torch."""
