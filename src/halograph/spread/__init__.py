"""Tensors that have the whole graph's shape and the user's order, and hold one worker's rows."""

from halograph.spread import own_rules as own_rules
from halograph.spread import rules as rules  # Importing a family registers it.
