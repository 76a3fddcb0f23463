"""AudioDataset and its batches."""
