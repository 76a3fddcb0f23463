"""From files to records, and from records to token ids."""
