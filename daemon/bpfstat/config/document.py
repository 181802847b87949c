"""Parses a YAML file into `ConfigNode`s. Import it lazily, since PyYAML takes 1 MiB."""

from pathlib import Path

import yaml

from ..errors import UserError
from .node import ConfigNode

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with aliases expanded
_DEPTH_MESSAGE = f"the nesting is too deep; keep it within {MAX_DEPTH} levels"
_REMEDIES = {  # for artifacts of copy and paste
    "\N{NO-BREAK SPACE}": "replace the no-break space near this line with a plain one",
    "\t": "indent with spaces, not tabs",
    "```": "remove the Markdown fence",
}
_DEFAULT_REMEDY = "check the indentation, and quote a value that starts with * [ { or holds `: `"
# libyaml, because PyYAML's own scanner rejects a tab after a colon or at the end of a line.
_Loader = yaml.CSafeLoader


def read_document(path: Path) -> ConfigNode:
    file = ConfigNode("", str(path))
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise file.make_error(
            f"cannot read it ({error.strerror}); check the path and mode"
        ) from None
    if len(data) > MAX_BYTES:
        raise file.make_error(f"the file is too large; keep it under {MAX_BYTES // 1024} KiB")
    try:
        _check_depth(data, path)
        roots = [
            _NodeConverter(path).convert_node(node, (), node, depth=0)
            for node in yaml.compose_all(data, _Loader)
        ]
    except yaml.MarkedYAMLError as error:
        raise _make_syntax_error(error, data, path) from None
    except yaml.YAMLError:
        raise file.make_error("the file has bytes that are not text; save it as UTF-8") from None
    first, *others = [*filter(None, roots)] or [file]
    if others:
        raise others[0].make_error("a second document starts here; remove the `---` above it")
    return first


def _check_depth(data: bytes, path: Path) -> None:
    """Call this before `yaml.compose_all`, which is recursive."""
    depth = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH and event.start_mark:
            raise ConfigNode("", f"{path}:{event.start_mark.line + 1}").make_error(_DEPTH_MESSAGE)


def _make_syntax_error(error: yaml.MarkedYAMLError, data: bytes, path: Path) -> UserError:
    # The scanner detects an unclosed quote or a missing colon only on a later line.
    is_scanner_error = (error.context or "").startswith("while scanning")
    mark = (is_scanner_error and error.context_mark) or error.problem_mark
    index, lines = mark.line if mark else 0, data.splitlines()
    nearby = b"\n".join(lines[max(index - 1, 0) : index + 2])
    remedy = next((_REMEDIES[s] for s in _REMEDIES if s.encode() in nearby), _DEFAULT_REMEDY)
    return ConfigNode("", f"{path}:{index + 1}").make_error(
        f"not valid YAML ({error.problem}); {remedy}"
    )


class _NodeConverter:
    def __init__(self, path: Path) -> None:
        self._path, self._value_count = path, 0

    def convert_node(
        self, node: yaml.Node, keys: tuple[str, ...], location: yaml.Node, depth: int
    ) -> ConfigNode:
        empty_node = self._locate(location, keys)
        self._value_count += 1
        if depth > MAX_DEPTH:  # through an alias
            raise empty_node.make_error(_DEPTH_MESSAGE)
        if self._value_count > MAX_VALUES:
            raise empty_node.make_error(f"the file has too many values; keep it under {MAX_VALUES}")
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise empty_node.make_error("YAML takes a leading ! for a tag; quote the value")
        content: str | list[ConfigNode] | dict[str, ConfigNode]
        if isinstance(node, yaml.ScalarNode):
            content = "" if node.tag.endswith(":null") else node.value.strip()
        elif isinstance(node, yaml.SequenceNode):
            content = [self.convert_node(item, keys, item, depth + 1) for item in node.value]
        else:
            content = {}
            for key, item in node.value:
                name = self.convert_node(key, keys, key, depth + 1).as_text()
                if name in content:
                    raise self._locate(key, (*keys, name)).make_error("it is set twice; remove one")
                content[name] = self.convert_node(item, (*keys, name), key, depth + 1)
        return ConfigNode(content, empty_node.source_location, self._path.parent)

    def _locate(self, node: yaml.Node, keys: tuple[str, ...]) -> ConfigNode:
        line = f"{self._path}:{node.start_mark.line + 1}"
        return ConfigNode("", f"{line}: {'.'.join(keys)[:100]}" if keys else line)
