"""Python imports this as it starts, in each process that has this folder on its path."""

import standin
from startup import collecting

collecting.rarely()
standin.install()
