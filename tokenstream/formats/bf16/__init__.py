"""The lossless bf16 codec."""
