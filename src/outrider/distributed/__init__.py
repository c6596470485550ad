"""All that only several processes need: workers, process groups, and tensor, pipeline and data parallelism."""
