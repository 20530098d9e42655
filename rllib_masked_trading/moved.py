"""Where the modules that RLlib's checkpoints name are now.

Those checkpoints are pickles, which find a class by the module that held it when it was stored.
tests/formats/test_moved.py lists each name that one can hold.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"{__package__}.{old}": f"{__package__}.{new}"
    for old, new in {
        "learning.env_settings": "envs.settings",
        "market.book": "market.upgrades",
        "market.book_settings": "market.settings.book",
        "plugin.algorithms": "plugin.rllib.algorithms",
        "plugin.learner": "plugin.rllib.learner",
        "plugin.modules": "plugin.rllib.modules",
        "plugin.runner": "plugin.rllib.runner",
    }.items()
}
# Of these, checkpoints hold only public names, which the package itself finds.
_PUBLIC = ("policy.account", "policy.broker", "policy.live_book", "workflows.serve.replay")
MOVED |= {f"{__package__}.{old}": __package__ for old in _PUBLIC}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
