"""What functions do with own rows outside a model. Importing a family registers it."""

from halograph.spread.own_rules import along as along
from halograph.spread.own_rules import autograd as autograd
from halograph.spread.own_rules import indexing as indexing
from halograph.spread.own_rules import reading as reading
from halograph.spread.own_rules import shapes as shapes
