"""A backend for each kind of URL."""
