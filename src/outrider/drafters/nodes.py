"""A path of guessed tokens, and what each drafter thinks comes next."""

from dataclasses import dataclass, field

# A drafter's probabilities for its likeliest next tokens. What they leave of 1 is its chance that all are wrong.
Opinion = dict[int, float]


@dataclass(eq=False, slots=True)
class Node:
    """A path of tokens after the last known one. The root's path is empty."""

    path: list[int]
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    opinions: dict[int, Opinion] = field(default_factory=dict)  # of what comes next, by the drafter's number
    ranked: list[tuple[float, int]] | None = None  # the opinions pooled: (probability, token), likeliest first

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node([*self.path, token], self)
        return self.children[token]
