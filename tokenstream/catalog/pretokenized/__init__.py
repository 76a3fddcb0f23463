"""Tokens in the files of other trainers, read in place: finding, probing and scanning them."""
