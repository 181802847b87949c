"""Filters, in the grammar of `perf record --filter`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..errors import UserError
from . import cgroups
from .suggestions import check_length, format_suggestion, parse_number

# bpfstat.h has limits as well, but checking a configuration must not need libbpf.
MAX_FILTERS, MAX_COMPARISONS = 8, 16
MAX_COMM_BYTES = 15


# Other types run for a packet or a socket, in the context of an arbitrary task.
_TASK_CONTEXT_TYPES = {
    "kprobe", "tracepoint", "raw_tracepoint", "raw_tracepoint_writable", "perf_event", "tracing",
    "lsm", "syscall", "sk_msg", "cgroup_sock", "cgroup_sock_addr", "cgroup_sockopt",
    "cgroup_device", "cgroup_sysctl",
}  # fmt: skip


class Term(Enum):
    CPU = "cpu"
    PID = "pid"
    TID = "tid"
    UID = "uid"
    GID = "gid"
    COMM = "comm"
    CGROUP = "cgroup"


class Operator(Enum):
    EQ = "=="
    NE = "!="
    LT = "<"
    LE = "<="
    GT = ">"
    GE = ">="
    AND = "&"  # any bit in common


class Comparison(NamedTuple):
    term: Term
    operator: Operator
    value: int | bytes | Path  # bytes for comm, without padding; a directory for cgroup


@dataclass(frozen=True)
class Filter:
    text: str
    clauses: tuple[tuple[Comparison, ...], ...]  # an AND of clauses, each an OR of comparisons

    def applies_to(self, program_type: str) -> bool:
        return program_type in _TASK_CONTEXT_TYPES or not self.task_terms

    @property
    def cgroups(self) -> set[Path]:
        values = (comparison.value for clause in self.clauses for comparison in clause)
        return {value for value in values if isinstance(value, Path)}

    @property
    def task_terms(self) -> tuple[Term, ...]:
        """Return the terms in use that mean nothing unless the program runs on behalf of a task."""
        used = {comparison.term for clause in self.clauses for comparison in clause}
        return tuple(term for term in Term if term in used - {Term.CPU})


_TOKEN = r"""(?P<quoted>"[^"]*"|'[^']*')|(?P<word>[^\s,|&()<>=!"']+)|\|\||&&|[<>=!]=|=[<>]|\S|$"""
_NO_BRACKETS = "there are no brackets; || binds tighter than the comma, so a || b, c needs none"
_UNCLOSED = "this quote is never closed; add the closing quote"
_TOKEN_HINTS = {
    **dict.fromkeys(("&&", "and", "AND"), "write a comma for 'and'"),
    **dict.fromkeys(("|", "or", "OR"), "write || for 'or'"),
    **dict.fromkeys(("!", "not", "NOT"), "there is no negation; invert the operator, as in !="),
    **dict.fromkeys("()", _NO_BRACKETS),
    **dict.fromkeys("\"'", _UNCLOSED),
    "=": "write == for 'equals'",
    "=<": "write <=",
    "=>": "write >=",
}


def parse_filter(
    text: str, find_cgroup: Callable[[str], Path] = cgroups.resolve_directory
) -> Filter:
    check_length(text, "filter")
    return _Parser(text.strip(), find_cgroup).parse_filter()


class _Parser:
    def __init__(self, text: str, find_cgroup: Callable[[str], Path]) -> None:
        self._text, self._find_cgroup = text, find_cgroup
        self._tokens = re.finditer(_TOKEN, text)  # the last one is empty
        self._token = next(self._tokens)

    def parse_filter(self) -> Filter:
        clauses: list[list[Comparison]] = [[]]
        for _ in range(MAX_COMPARISONS):
            clauses[-1].append(self._parse_comparison())
            separator = self._advance()
            if not separator:
                return Filter(self._text, tuple(map(tuple, clauses)))
            if separator == ",":
                clauses.append([])
            elif separator != "||":
                self._reject_token("expected a comma, || or the end")
            self._advance()
        self._abort(f"more than {MAX_COMPARISONS} comparisons; use fewer, with < and > for ranges")

    def _parse_comparison(self) -> Comparison:
        terms = {term.value: term for term in Term}
        term = terms.get(self._token[0].lower())
        if term is None:
            self._reject_token(f"expected a term; {format_suggestion(self._token[0], terms)}")
        operators = {operator.value: operator for operator in Operator}
        operator = operators.get(self._advance())
        if operator is None:
            self._reject_token(f"expected an operator; choose from {' '.join(operators)}")
        if term in (Term.COMM, Term.CGROUP) and operator not in (Operator.EQ, Operator.NE):
            self._abort(f"{term.value} has no order or bits; use == or !=")
        self._advance()
        return Comparison(term, operator, self._parse_value(term))

    def _parse_value(self, term: Term) -> int | bytes | Path:
        bare, quoted = self._token["word"], self._token["quoted"]
        text = quoted[1:-1] if quoted else bare
        if not text or not text.isprintable():
            self._reject_token(f"expected a printable value for {term.value}")
        if term is Term.CGROUP:
            try:
                return self._find_cgroup(text)
            except UserError as error:
                self._abort(str(error))
        if term is Term.COMM:
            if bare and {"*", "?"} & set(bare):
                self._abort("comm takes no wildcards; quote the name if it has this character")
            comm = text.encode()
            if len(comm) > MAX_COMM_BYTES:
                prefix = comm[:MAX_COMM_BYTES].decode(errors="ignore")
                self._abort(f"the kernel keeps {MAX_COMM_BYTES} bytes of a comm; write {prefix!r}")
            return comm
        value = parse_number(text, bits=32)
        if value is None:
            self._abort(f"{term.value} needs a decimal or 0x number from 0 to {2**32 - 1}")
        return value

    def _advance(self) -> str:
        self._token = next(self._tokens)
        return self._token[0]

    def _reject_token(self, expectation: str) -> NoReturn:
        self._abort(_TOKEN_HINTS.get(self._token[0], expectation))

    def _abort(self, problem: str) -> NoReturn:
        # One column for each character aligns the caret, and keeps control characters out.
        line = "".join(character if character.isprintable() else " " for character in self._text)
        raise UserError(f"filter: {problem}\n  {line}\n  {' ' * self._token.start()}^")
