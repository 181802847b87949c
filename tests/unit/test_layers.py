"""The layout that docs/architecture.md describes."""

import ast
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
LAYERS = [
    "config",
    "model",
    "discover",
    "collectors",
    "pipeline",
    "engine",
    "ipc",
    "render",
    "exporter",
    "service",
    "cli",
]
MODULES = {
    path.relative_to(CHECKOUT / root): ast.parse(path.read_bytes())
    for root in ("daemon", "skel")
    for path in (CHECKOUT / root).rglob("*.py")
    if path.name != "__main__.py"
}


def iter_imports(path):
    for node in ast.walk(MODULES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(path.parent.parts)
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def get_layer_index(parts):
    """Return the index in LAYERS, -1 for other bpfstat modules, or -2 outside bpfstat."""
    if parts[0] != "bpfstat":
        return -2
    return LAYERS.index(parts[1]) if parts[1] in LAYERS else -1


def test_each_layer_imports_only_from_lower_layers():
    pairs = [(path, name) for path in MODULES for name in iter_imports(path)]
    assert len(pairs) > 1000
    assert [
        pair
        for pair in pairs
        if get_layer_index(pair[1].split(".")) > get_layer_index(pair[0].parts)
    ] == []


def test_the_exporter_and_the_client_import_no_collection_code():
    server_modules = (Path("bpfstat/ipc/server.py"), Path("bpfstat/ipc/sessions.py"))
    output_modules = [
        p for p in MODULES if p.parts[1] in ("ipc", "exporter") and p not in server_modules
    ]
    internal_packages = (
        "bpfstat.collectors",
        "bpfstat.pipeline",
        "bpfstat.engine",
        "bpfstat.discover",
    )
    assert [
        (p, name)
        for p in output_modules
        for name in iter_imports(p)
        if name.startswith(internal_packages)
    ] == []


def test_public_class_names_are_unique():
    classes = (n for tree in MODULES.values() for n in tree.body if isinstance(n, ast.ClassDef))
    names = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_architecture_lists_the_layers_in_order():
    text = (CHECKOUT / "docs/architecture.md").read_text()
    offsets = [text.index(f"| `{layer}/` |") for layer in LAYERS]
    assert offsets == sorted(offsets)
