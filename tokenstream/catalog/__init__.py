"""What a source holds: its shards, their indexes and their verified bytes. No torch."""
