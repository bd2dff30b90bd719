import ast
import subprocess
import sys
from pathlib import Path

import safe_rl as srl

LAYERS = [
    *("identity", "bounds", "returns", "policies", "data", "estimators", "evidence", "evaluation"),
    *("diagnosis", "gate", "search", "improvement", "envs", "agents", "report", "cli"),
]


def test_each_layer_imports_only_those_before_it():
    root = Path(srl.__file__).parent
    for rank, layer in enumerate(LAYERS):
        files = [*root.glob(f"{layer}.py"), *(root / layer).rglob("*.py")]
        assert files
        for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("safe_rl"):
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert not set(names) & set(LAYERS[rank + 1 :]), (layer, node.module)


def test_heavy_libraries_load_on_first_use():
    code = """
import sys, safe_rl as srl
assert "scipy" not in sys.modules
srl.Daedalus("baseline", "SafeRL/SimpleGridworld-v0").learn(total_episodes=100)
print(*{"torch", "cma", "matplotlib", "scipy.stats", "pandas"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_every_public_name_exists():
    assert all(getattr(srl, name) is not None for name in srl.__all__)
