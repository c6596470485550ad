"""Starting worker processes, and torch.distributed groups among them."""

from outrider.parallel.crew import Crew
from outrider.parallel.group import Group, LostRankError
from outrider.parallel.launch import first_gpu, launch
from outrider.parallel.torchrun import join_torchrun

__all__ = ["Crew", "Group", "LostRankError", "first_gpu", "join_torchrun", "launch"]
