"""One engine over several processes, by tensor and pipeline parallelism.

The user's process is the leader: rank 0 of the last stage. It runs the ordinary engine and decides everything.
"""
