"""Under emulation, each engine takes about 10 s to find the hook functions in /proc/kallsyms."""

from functools import cache
from pathlib import Path

import pytest

from bpfstat.collectors.samples import hook_symbols

_read_symbols = hook_symbols.read_symbols
_find_hook_function = cache(hook_symbols.find_hook_function)


@cache
def _read_static_symbols(kptr_restrict):
    """Return the hook functions without trampolines. `kptr_restrict` is only the cache key."""
    generated_prefixes = ("bpf_trampoline_", "ftrace_trampoline")
    return [symbol for symbol in _read_symbols() if not symbol.name.startswith(generated_prefixes)]


def _get_cached_symbols():
    return _read_static_symbols(Path("/proc/sys/kernel/kptr_restrict").read_text())


@pytest.fixture(autouse=True)
def _cache_hook_symbols(request):
    """Share one read of /proc/kallsyms among the engines in this process."""
    # The `monkeypatch` fixture would make a test's own patches outlast its other fixtures.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hook_symbols, "find_hook_function", _find_hook_function)
        if not request.node.get_closest_marker("uncached_kallsyms"):
            patch.setattr(hook_symbols, "read_symbols", _get_cached_symbols)
        yield
