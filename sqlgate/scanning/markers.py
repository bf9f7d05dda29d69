"""What scanning leaves in place of a value. None of it can be taken for data, or read as a number."""

from typing import Final

REDACTED: Final = b"[REDACTED]"
WITHHELD: Final = b"[withheld by sqlgate]"

_STARS: Final = bytes.maketrans(b"0123456789", b"*" * 10)
_GROUPED: Final = (b"**** **** **** ****", b"****-****-****-****", b"***-**-****")

MARKERS: Final = (REDACTED, WITHHELD, *_GROUPED)
"""Every value that scanning has changed contains one of these, so a write that holds one would lose data."""


def marker_for(secret: bytes) -> bytes:
    """Stars alone only in the layouts that everyone knows: a plain run of them is also ordinary text."""
    starred = secret.translate(_STARS)
    return starred if starred in _GROUPED else REDACTED.ljust(len(secret), b"*")
