"""Tracks the addresses of the kernel functions in `hooks.FUNCTIONS`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...discover.hooks import ANY_FUNCTION, Extent, HookSite, find_hook_function
from ...discover.kallsyms import KernelSymbols
from ...rate_limiter import CpuRateLimiter
from .side_band import KernelCode, SideBand
from .stacks import Indexes, Words

_MAX_FUNCTION_BYTES = 1 << 13  # kallsyms has no sizes, so a module's last function needs a bound.

_Functions = Mapping[int, tuple[int, HookSite, Extent]]  # the end address first, by start address


class HookTable(NamedTuple):
    """The arrays have an element for each function, ordered by address, after one placeholder."""

    sites: tuple[HookSite, ...]  # Index 0 means no hook.
    starts: Words
    ends: Words
    extents: Indexes
    site_indexes: Indexes
    hook_indexes: Indexes  # equal for all functions of one hook
    has_kernel_symbols: bool  # /proc/kallsyms has been read


def build_hook_table(functions: _Functions, has_kernel_symbols: bool) -> HookTable:
    starts = sorted(functions)
    rows = [(0, HookSite(""), Extent.NONE), *(functions[start] for start in starts)]
    sites = tuple(dict.fromkeys(site for _, site, _ in rows))
    site_indexes = {site: index for index, site in enumerate(sites)}
    hook_indexes = {site.hook: index for index, site in enumerate(sites)}
    return HookTable(
        sites,
        np.array([0, *starts], np.uint64),
        np.array([end for end, _, _ in rows], np.uint64),
        np.array([extent for _, _, extent in rows], np.intp),
        np.array([site_indexes[site] for _, site, _ in rows], np.intp),
        np.array([hook_indexes[site.hook] for _, site, _ in rows], np.intp),
        has_kernel_symbols,
    )


def read_symbols() -> list[KernelCode]:
    """Return the listed functions from /proc/kallsyms, or none if their addresses are hidden."""
    return [
        KernelCode(name, start, min(end, start + _MAX_FUNCTION_BYTES))
        for name, start, end in KernelSymbols(function_pattern=ANY_FUNCTION)
    ]


class HookSymbols:
    def __init__(self) -> None:
        self._functions: dict[int, tuple[int, HookSite, Extent]] = {}
        self._freed_addresses: set[int] = set()
        self._rate_limiter = CpuRateLimiter()
        self._is_stale, self._module_count = True, 0
        self._table = build_hook_table({}, has_kernel_symbols=False)

    def update_table(self, side_band: SideBand, may_read_kallsyms: bool) -> HookTable:
        """Apply the kernel's reports of generated code, and reread stale symbols."""
        module_count, changes = self._module_count, side_band.code
        with suppress(OSError):  # The kernel does not report the code of a new module.
            self._module_count = os.stat("/sys/module").st_nlink
        self._is_stale |= not side_band.is_complete or module_count != self._module_count
        is_reread = False
        if self._is_stale and may_read_kallsyms and self._rate_limiter.is_available():
            with self._rate_limiter.measure(), suppress(OSError):
                changes = [*read_symbols(), *changes]
                self._functions, self._is_stale, is_reread = {}, False, True
        has_changed = is_reread or bool(self._freed_addresses)
        # Freed code stays for one reading, which has its last samples.
        while self._freed_addresses:
            self._functions.pop(self._freed_addresses.pop(), None)
        for name, start, end, is_freed in changes:
            if row := find_hook_function(name):
                self._functions[start], has_changed = (end, *row), True
                (self._freed_addresses.add if is_freed else self._freed_addresses.discard)(start)
        if has_changed:
            has_kernel_symbols = is_reread or self._table.has_kernel_symbols
            self._table = build_hook_table(self._functions, has_kernel_symbols)
        return self._table
