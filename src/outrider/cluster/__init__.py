"""Whole engines on a Ray cluster: batch jobs through Ray Data, and the server through Ray Serve."""
