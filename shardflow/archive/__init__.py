"""TAR reading and writing, grouping members into samples, and the .sfi index."""
