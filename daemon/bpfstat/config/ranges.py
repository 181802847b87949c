"""Parsers for numbers within a range, and defaults that several layers share."""

from argparse import ArgumentTypeError
from collections.abc import Callable


def make_number_parser(
    low: float, high: float, number_type: Callable[[str], float] = float
) -> Callable[[str], float]:
    def parse_value(text: str) -> float:
        try:
            if low <= (value := number_type(text)) <= high:
                return value
        except ValueError:
            pass
        has_unit = text[:1].isdigit() and (text[-1].isalpha() or text[-1] == "%")
        hint, whole = ", written without a unit" * has_unit, "whole " * (number_type is int)
        raise ArgumentTypeError(f"{text!r} is not a {whole}number from {low} to {high}{hint}")

    return parse_value


def make_percentage_parser(low: float, high: float) -> Callable[[str], float]:
    """Return a parser of a number from `low` to `high` with an optional percent sign."""

    def parse_value(text: str) -> float:
        try:
            return make_number_parser(low, high)(text.removesuffix("%"))
        except ArgumentTypeError:
            message = f"{text!r} is not a percentage from {low} to {high}, such as 5%"
            raise ArgumentTypeError(message) from None

    return parse_value


BUDGET = make_percentage_parser(0.01, 100)
INTERVAL = make_number_parser(10, 3_600_000, int)
DEFAULT_PORT, DEFAULT_SOCKET = 10435, "/run/bpfstat/bpfstat.sock"
