"""PackedDataset and its batches."""
