"""A missing client skips its tests, or fails them under SQLGATE_TEST_REQUIRE_CLIENTS=1."""

import importlib
import importlib.util
import os

import pytest


def require(present, what):
    if present:
        return
    if os.environ.get("SQLGATE_TEST_REQUIRE_CLIENTS") == "1":
        pytest.fail(f"{what} is not installed, and SQLGATE_TEST_REQUIRE_CLIENTS=1", pytrace=False)
    pytest.skip(f"{what} is not installed", allow_module_level=True)


def module(name):
    require(importlib.util.find_spec(name.partition(".")[0]), name)
    return importlib.import_module(name)
