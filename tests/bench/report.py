"""Prints one line for each result, with its goal if it has one."""

import statistics


def print_heading(text):
    print(f"\n{text}", flush=True)


def print_result(name, value, unit="", *, at_most=None, within=None, note=""):
    verdict = ""
    if at_most is not None:
        verdict = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:g}"
    if within is not None:
        verdict = f"{'met' if abs(value) <= within else 'MISSED'}: within {within:g}"
    formatted = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    print(f"  {name:<58}{formatted:>9} {unit:<5}{note:<24}{verdict}".rstrip(), flush=True)


def compute_percent_error(value, truth):
    return 100 * (value / truth - 1)


def compute_mean_and_interval(values):
    """Return the mean and the half-width of its 95% confidence interval, for 10 or more values."""
    t_quantile = 1.96 + 2.7 / (len(values) - 1)
    return statistics.fmean(values), t_quantile * statistics.stdev(values) / len(values) ** 0.5
