import time


def eventually(predicate, timeout=15):
    """Poll until `predicate` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {result!r} after {timeout} seconds")
        time.sleep(0.02)
    return result
