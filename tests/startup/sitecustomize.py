"""Python imports this as it starts, in each process that a test starts."""

import collecting

collecting.rarely()
