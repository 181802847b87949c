import sys

from tests.harness.environments import CURRENT_GUEST

# The host then caches the rewritten bytecode of plugins and test modules for the guests.
sys.dont_write_bytecode = False

pytest_plugins = ["tests.harness.plugin", "tests.support.fixtures"]

if not CURRENT_GUEST:  # the guests have no use for hypothesis, and it is slow to import
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=100,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("quick")
