"""Single HTTP requests: connections, redirects, and what an answer means."""
