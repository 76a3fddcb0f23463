"""The parts of `tokenize`: files to records, records to examples, examples to shards."""
