"""Clips: finding, fetching and decoding them. No torch."""
