"""Evaluate robot policies as tests.

The public names are listed in `__init__.pyi`, which type checkers read too. Each is imported
on first use, so that loading the plugin stays cheap.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
