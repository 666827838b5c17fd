"""Loading `file.py:name` without putting the user's folder on `sys.path`."""

import builtins
import hashlib
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import strategies
from fl_app.config import RunConfig, to_settings
from fl_app.config.loading import CODE_KEYS
from fl_app.config.schema import is_user_code
from fl_app.errors import ConfigError, describe

_PREFIX = "_fl_app_user_"


def load(reference: str) -> Any:
    """The object that `file.py:name` names.

    The file's folder becomes a private package, in which the file imports its neighbours as a
    script would. So a neighbour called `simulation.py` hides nothing from our code.
    """
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"{reference}: there is no file {path}")
    package = _PREFIX + hashlib.sha256(bytes(path.parent)).hexdigest()[:12]
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(path.parent)]
        sys.modules[package] = module_from_spec(spec)
    try:
        module = importlib.import_module(f"{package}.{path.stem}")
    except Exception as error:
        raise ConfigError(f"{path} cannot be imported: {describe(error)}") from error
    if not hasattr(module, name):
        raise ConfigError(f"{reference}: {path.name} defines no {name}")
    return getattr(module, name)


def references(config: RunConfig) -> list[str]:
    """Every `file.py:name` in a config."""
    settings = to_settings(config)
    return [str(settings[key]) for key in CODE_KEYS if is_user_code(str(settings[key]))]


def is_neighbour(folder: Path, module: str, names: Sequence[str] = ()) -> bool:
    """Whether `from module import names`, in a user's file, means a file in the user's folder."""
    top = module.partition(".")[0]
    ours = module != top or set(names) <= set(strategies.__all__)
    if top == "fl_app" or (top == "strategies" and ours):
        return False
    if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
        return True
    # As in Python, a folder without `__init__.py` loses to an installed package.
    return (folder / top).is_dir() and find_spec(top) is None


class _Loader(SourceFileLoader):
    """Gives a user's module an `import` that looks among its neighbours first."""

    def exec_module(self, module: ModuleType) -> None:
        package = module.__name__.partition(".")[0]
        folder = Path(sys.modules[package].__path__[0])

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            if not level and is_neighbour(folder, name, fromlist or ()):
                globals, level = {"__package__": package}, 1
            return __import__(name, globals, locals, fromlist, level)

        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
        super().exec_module(module)


class _Finder:
    """Has `_Loader` load the modules of users' packages."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_FINDER = _Finder()
