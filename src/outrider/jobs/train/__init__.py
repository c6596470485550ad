"""Training a drafter: the target writes answers, and a head or a phrase prior learns from them."""
