"""How a user's file finds its neighbours, here and when it is shipped."""

import sys

from deploy.user_files import modules_of
from fl_app import user_code

TASK = """
import json
import nets.small
from model import DEPTH
from strategies import OWN
from . import deploy
FOUND = [json.dumps(nets.small.WIDTH), DEPTH, OWN, deploy.PORT]
"""


def project(folder, depth):
    files = {
        "task.py": TASK,
        "model.py": f"DEPTH = {depth}",
        "nets/small.py": "import simulation\nWIDTH = simulation.WIDTH",
        "simulation.py": "WIDTH = 8",
        "strategies.py": "from strategies import Rule\nOWN = Rule.__name__",
        "deploy.py": "PORT = 80",
    }
    for name, text in (files | {"json/data.txt": "", "secret.py": ""}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {folder / name for name in files}


def test_neighbours_import_as_in_a_script_and_two_projects_keep_their_own(tmp_path):
    path = list(sys.path)
    for depth in (1, 2):
        project(tmp_path / str(depth), depth)
        assert user_code.load(f"{tmp_path}/{depth}/task.py:FOUND") == ["8", depth, "Rule", 80]
    assert sys.path == path
    assert "model" not in sys.modules


def test_what_is_imported_is_shipped_and_nothing_else(tmp_path):
    imported = project(tmp_path, 1)
    assert modules_of(tmp_path / "task.py") == imported
