"""URLs, ranged reads, retries and the disk cache."""
