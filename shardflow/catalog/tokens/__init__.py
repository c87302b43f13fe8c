"""Token sets: their format, and reading them as rows."""
