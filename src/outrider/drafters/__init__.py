"""The drafters. Nothing outside this package and `cuda` knows how any of them works."""
