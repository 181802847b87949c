"""The dashboards' generator: `python -m deploy.grafana` writes the JSON files beside it."""

import warnings

# The SDK deprecates this schema for one that only the newest Grafana can import.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from grafana_foundation_sdk.cog.encoder import JSONEncoder

    from . import fleet, program


def generate_dashboards() -> dict[str, str]:
    """Return the text of each file, by its name."""
    encoder = JSONEncoder(sort_keys=True, indent=2)
    dashboards = (
        builder.build() for builder in (fleet.build_dashboard(), program.build_dashboard())
    )
    return {f"{dashboard.uid}.json": encoder.encode(dashboard) + "\n" for dashboard in dashboards}
