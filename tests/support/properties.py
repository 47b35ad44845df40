"""This helper gives the property tests settings that make every run the same."""

from hypothesis import HealthCheck, settings


def examples(count):
    """Return a decorator that tries this many seeded examples, with no time limit and no stored failures."""
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
