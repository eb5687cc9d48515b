"""One file for each family of rules. Importing one registers them."""

from halograph.spread.rules import autograd as autograd
from halograph.spread.rules import gathering as gathering
from halograph.spread.rules import look_ups as look_ups
from halograph.spread.rules import pointwise as pointwise
from halograph.spread.rules import reading as reading
from halograph.spread.rules import scatters as scatters
