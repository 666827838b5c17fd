"""A user's rule, in a file with the name of one of our packages."""

from strategies import Rule


class Halfway(Rule):
    def combine(self, updates):
        return updates.values.mean(0) / 2
