"""Python imports this as it starts, in each process that has this folder on its path."""

import standin

standin.install()
