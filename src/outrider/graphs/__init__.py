"""Work that is captured once and replayed on fixed buffers, and the copies that feed and read those buffers."""

from outrider.graphs.capture import Graphs, bucket_of, buckets_up_to
from outrider.graphs.padded import PaddedBatch
from outrider.graphs.passes import CapturedPass, DeviceRoom
from outrider.graphs.transfer import Download, Stopwatch

__all__ = ["CapturedPass", "DeviceRoom", "Download", "Graphs", "PaddedBatch", "Stopwatch", "bucket_of", "buckets_up_to"]
