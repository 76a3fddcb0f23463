"""A catalog as documents and rows of tokens. No torch."""
