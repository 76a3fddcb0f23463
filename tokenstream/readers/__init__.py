"""Data sets, batches and the DataLoader."""
