"""Making views and side sets: matching tables to a data set's keys, out of core, with DuckDB."""
