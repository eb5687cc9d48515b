"""Pickles for the private pipes between a parent and the workers that it has started."""

import re
import sys

import cloudpickle

# PyG gives a layer's class methods from modules that it generates. A class of the script itself
# travels by value, and no other process can import those.
_GENERATED = re.compile(r"__main___\w+_(propagate|edge_updater)")


def dumps(value: object) -> bytes:
    for name, module in list(sys.modules.items()):
        if _GENERATED.fullmatch(name):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(value)
