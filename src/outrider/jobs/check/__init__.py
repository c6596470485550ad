"""Checking a drafter: whether it fits, how often it is right and why not, and what it gains."""
