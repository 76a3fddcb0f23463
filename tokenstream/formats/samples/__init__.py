"""WebDataset samples: their keys, their members, and what an index says of them."""
