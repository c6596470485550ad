"""The loop: schedule, draft, verify, accept, commit."""
