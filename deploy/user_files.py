"""Which of a user's files a run needs. Nothing else is ever shipped."""

import ast
from collections.abc import Iterator
from pathlib import Path

from fl_app.errors import ConfigError
from fl_app.user_code import is_neighbour


def modules_of(entry: Path) -> set[Path]:
    """A Python file, and the files below its folder that it imports."""
    found: set[Path] = set()
    waiting = [entry]
    while waiting:
        path = waiting.pop()
        if path not in found:
            found.add(path)
            waiting += _imported(path, entry.parent)
    return found


def _imported(path: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes(), path)
    except SyntaxError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    package = path.parent.relative_to(root).parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if is_neighbour(root, alias.name):
                    yield from _along(root, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package) + 1:
            names = [alias.name for alias in node.names]
            if node.level or is_neighbour(root, str(node.module), names):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                module = node.module.split(".") if node.module else []
                for name in names:
                    yield from _along(root, [*base, *module, name])


def _along(root: Path, parts: list[str]) -> Iterator[Path]:
    """The files that importing a dotted name would run."""
    for depth in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:depth])
        yield from filter(Path.is_file, (stem / "__init__.py", stem.parent / f"{stem.name}.py"))
