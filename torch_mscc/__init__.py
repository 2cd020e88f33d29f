"""Fast collective communication for PyTorch: `dist.init_process_group("mscc")`.

torch finds the backend by itself. Import this package for what torch has no call for.
"""

from torch_mscc._api import PathCounts, Stats, check, dump, stats, take_over, trim
from torch_mscc._autoload import register as _register

__all__ = ["PathCounts", "Stats", "check", "dump", "stats", "take_over", "trim"]

_register()
