"""How many engines a cluster gets, and what each one reserves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outrider.config import EngineOptions, checks

Nodes = Sequence[Mapping[str, float]]  # each node's resources, under Ray's names


@dataclass(frozen=True)
class Placement:
    """An engine's ranks share one node."""

    num_engines: int
    num_cpus: int  # of each engine, and so its threads
    num_gpus: int

    def __str__(self) -> str:
        counts = [(self.num_engines, "engine"), (self.num_cpus, "CPU"), (self.num_gpus, "GPU")]
        engines, *each = (f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count)
        return f"{engines} with {' and '.join(each)}{' each' * (self.num_engines > 1)}"

    def room(self, nodes: Nodes) -> int:
        """How many such engines the nodes hold."""
        needs = {name: count for name, count in (("CPU", self.num_cpus), ("GPU", self.num_gpus)) if count}
        return sum(min(int(node.get(name, 0)) // count for name, count in needs.items()) for node in nodes)


@dataclass(frozen=True)
class ClusterRequest:
    """What the user asked for. A count that is None follows the cluster."""

    address: str
    num_engines: int | None = None
    num_cpus: int | None = None

    def __post_init__(self) -> None:
        checks.optional_integer("--ray-cpus", self.num_cpus, 1)

    def num_local_cpus(self, options: EngineOptions, num_threads: int) -> int:
        return max(num_threads, (self.num_engines or 1) * (self.num_cpus or options.num_ranks))

    def check(self, options: EngineOptions) -> None:
        if options.device.startswith("cuda:"):
            raise ValueError(f"Ray assigns the GPUs, so device cannot be {options.device!r}; use cuda")
        if self.num_cpus is not None and self.num_cpus < (ranks := options.num_ranks):
            raise ValueError(f"an engine of {ranks} ranks needs as many CPUs, not {self.num_cpus}; raise --ray-cpus")

    def place(self, options: EngineOptions, nodes: Nodes) -> Placement:
        """On GPUs, as many engines as fit. On CPUs, one for each node, as its batch shares one read of the weights."""
        ranks = options.num_ranks
        on_gpus = options.device == "cuda" or (options.device == "auto" and any(node.get("GPU") for node in nodes))
        least = Placement(self.num_engines or 1, self.num_cpus or ranks, ranks * on_gpus)
        if (room := least.room(nodes)) < least.num_engines:
            cpus, gpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("CPU", "GPU"))
            raise ValueError(
                f"the cluster has room for {room} of the {least} (nodes: {len(nodes)}, CPUs: {cpus}, GPUs: {gpus}), "
                "and an engine stays on one node; lower the parallel sizes or --ray-cpus, or add nodes"
            )
        if on_gpus or self.num_cpus:
            return Placement(self.num_engines or room, least.num_cpus, least.num_gpus)
        num_engines = self.num_engines or sum(least.room([node]) > 0 for node in nodes)
        largest = int(max(node.get("CPU", 0) for node in nodes))
        choices = (Placement(num_engines, cpus, 0) for cpus in range(largest, ranks - 1, -1))
        return next(choice for choice in choices if choice.room(nodes) >= num_engines)


def live_nodes() -> Nodes:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
