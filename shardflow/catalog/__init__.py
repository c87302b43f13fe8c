"""From a source to its table of shards: manifests, and finding and building indexes."""
