"""The client encodings that the gate can read exactly as the server does.

In each, a byte below 128 is always that ASCII character. The others (SJIS, BIG5, GBK and the like)
can hide a quote or a backslash inside a character, and are refused.
"""

import re
from functools import lru_cache
from typing import Final

_CODECS: Final = {
    **dict.fromkeys(("utf8", "unicode", "sqlascii"), "utf-8"),
    **{f"latin{n}": f"iso8859-{part}" for n, part in enumerate((1, 2, 3, 4, 9, 10, 13, 14, 15, 16), 1)},
    **{f"iso8859{part}": f"iso8859-{part}" for part in (*range(1, 11), 13, 14, 15, 16)},
    **{f"{name}{page}": f"cp{page}" for name in ("win", "windows") for page in (866, 874, *range(1250, 1259))},
    **{"koi8": "koi8-r", "koi8r": "koi8-r", "koi8u": "koi8-u"},
    **{"eucjp": "euc_jp", "euckr": "euc_kr", "euccn": "gb2312", "eucjis2004": "euc_jis_2004"},
}


@lru_cache(maxsize=64)
def codec_of(encoding: str) -> str | None:
    """Python's name for a Postgres encoding, in any spelling that Postgres accepts."""
    return _CODECS.get(re.sub("[^a-z0-9]", "", encoding.lower()))
