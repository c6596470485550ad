"""Measurements: plain against speculative decoding, and the price of a row."""

FORMAT_VERSION = 1  # of the reports
