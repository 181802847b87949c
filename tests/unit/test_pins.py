"""The pinned versions in the packages satisfy pyproject.toml."""

import tomllib

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.harness import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PINS = tomllib.loads((CHECKOUT / "packaging/pins.toml").read_text())


def test_each_dependency_is_pinned_to_a_version_that_it_allows():
    pinned = dict(pin.split("==") for pin in PINS["pypi"]["packages"])
    pinned["numpy"] = PINS["numpy"]["version"]
    specifiers = {r.name: r.specifier for r in map(Requirement, PROJECT["dependencies"])}
    assert pinned.keys() == specifiers.keys()
    assert [name for name, version in pinned.items() if version not in specifiers[name]] == []


def test_the_bundled_python_satisfies_requires_python():
    pinned = dict(pin.split("==") for pin in PINS["conda"]["packages"] if "==" in pin)
    assert pinned["python"] in SpecifierSet(PROJECT["requires-python"])
