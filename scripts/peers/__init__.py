"""The parts of compare_peers.py and measure_quality.py."""
