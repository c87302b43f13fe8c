"""Writing token sets."""
