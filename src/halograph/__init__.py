"""Graph neural networks on graphs that outgrow one device.

`__init__.pyi` lists the public names. Each loads on first use, so that `import halograph` loads
no framework.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
