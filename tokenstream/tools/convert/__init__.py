"""Rewriting shards as indexed blocks, or in another layout."""
