"""Runs a module's scenarios side by side, since each spends its time waiting for Slurm's timers."""

from concurrent.futures import ThreadPoolExecutor

import pytest


def side_by_side(at_once):
    """A decorator that makes a test of a function with no arguments.

    The first such test to run starts all those that were selected, and each waits for its own.
    """
    scenarios, futures = {}, {}

    def decorate(scenario):
        @pytest.mark.slow
        @pytest.mark.xdist_group(scenario.__module__)
        def test(request):
            if not futures:
                pool = ThreadPoolExecutor(at_once)
                request.session.addfinalizer(lambda: pool.shutdown(cancel_futures=True))
                for item in request.session.items:
                    if (function := getattr(item, "function", None)) in scenarios:
                        futures[function] = pool.submit(scenarios[function])
            futures[test].result()

        scenarios[test] = scenario
        return test

    return decorate
