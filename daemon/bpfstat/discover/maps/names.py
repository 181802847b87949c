"""Recovers full map names from BTF, since the kernel truncates them to 15 characters."""

from collections.abc import Mapping

from bpfskel import loaded
from bpfskel.btf import Btf
from bpfskel.loaded import TRUNCATED_NAME_LENGTH, MapInfo

from ..resource_errors import suppress_unless_resource_error

Definitions = Mapping[str, Mapping[str, int]]


def read_definitions(btf_id: int) -> Definitions:
    with suppress_unless_resource_error(), Btf.from_id(btf_id) as btf:
        return btf.get_map_definitions()
    return {}


def get_declared_name(info: MapInfo, definitions: Definitions) -> str | None:
    """Return the name of the only definition that matches `info`, or None."""
    candidates = {
        name: declared
        for name, declared in definitions.items()
        if name[:TRUNCATED_NAME_LENGTH] == info.name
        and loaded.get_map_type(declared.get("type", 0)) == info.type
    }
    # A loader may override these attributes, so they only break ties.
    for attribute in ("key_size", "value_size", "max_entries"):
        if len(candidates) > 1:
            actual = getattr(info, attribute)
            candidates = {
                name: declared
                for name, declared in candidates.items()
                if (declared.get(attribute) or actual) == actual
            }
    return next(iter(candidates)) if len(candidates) == 1 else None
