"""A planner that reads no clock, for tests that need drafters to see step costs."""

from outrider.engine.planner import FixedPlanner


class ConstantPlanner(FixedPlanner):
    """Gives the same budget at every step, and verifies all that is proposed."""

    def __init__(self, budget):
        super().__init__(())
        self.constant_budget = budget

    def budget(self, shape, contexts, free_rows):
        return self.constant_budget
