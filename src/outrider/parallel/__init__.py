"""Starting worker processes, and torch.distributed groups among them."""

from outrider.parallel.crew import Crew
from outrider.parallel.group import Group, LostRankError
from outrider.parallel.launch import launch
from outrider.parallel.torchrun import join_torchrun

__all__ = ["Crew", "Group", "LostRankError", "join_torchrun", "launch"]
