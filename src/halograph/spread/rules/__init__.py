"""One file for each family of rules. Importing one registers them."""

from halograph.spread.rules import autograd as autograd
from halograph.spread.rules import batches as batches
from halograph.spread.rules import casts as casts
from halograph.spread.rules import contractions as contractions
from halograph.spread.rules import counting as counting
from halograph.spread.rules import draws as draws
from halograph.spread.rules import dropout as dropout
from halograph.spread.rules import extremes as extremes
from halograph.spread.rules import factories as factories
from halograph.spread.rules import functions as functions
from halograph.spread.rules import gathering as gathering
from halograph.spread.rules import indexing as indexing
from halograph.spread.rules import look_ups as look_ups
from halograph.spread.rules import losses as losses
from halograph.spread.rules import norms as norms
from halograph.spread.rules import other_axes as other_axes
from halograph.spread.rules import pointwise as pointwise
from halograph.spread.rules import products as products
from halograph.spread.rules import reading as reading
from halograph.spread.rules import reductions as reductions
from halograph.spread.rules import reshapes as reshapes
from halograph.spread.rules import reversible as reversible
from halograph.spread.rules import scatters as scatters
from halograph.spread.rules import shapes as shapes
from halograph.spread.rules import slicing as slicing
from halograph.spread.rules import sparse as sparse
