"""One engine in one process each. A worker may run in another Python, so it imports only its own engine."""
