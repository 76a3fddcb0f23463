"""Tokenizing text and conversations into shards."""
