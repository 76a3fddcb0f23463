"""Rewriting shards as one indexed data set, or in another layout."""
