"""The benchmarks: plain against speculative decoding, and the time of a forward pass by its number of rows."""
