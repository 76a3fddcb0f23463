"""R2 and S3."""
