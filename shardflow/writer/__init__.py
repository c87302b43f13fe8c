"""Writing shards, sample by sample or from a whole source."""
