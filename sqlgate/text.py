"""Untrusted text for a person to read: every script and emoji as it is, and nothing that hides or reorders."""

import re
import unicodedata
from typing import Final

RIGHT_TO_LEFT: Final = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
_NOT_PLAIN: Final = re.compile(
    "(?P<flag>\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f)"
    "|(?P<joiner>(?<=[^\0-\u05ff\u2000-\u206f\ufeff])[\u200c\u200d])"  # in Persian, Indic scripts and emoji
    f"|(?P<direction>(?<=[{RIGHT_TO_LEFT}])[\u200e\u200f])"
    "|[^ -~]"
)
_EMOJI: Final = range(0x1F000, 0x1FB00)  # some are newer than Python's tables


def visible(text: str, keep: str = "") -> str:
    """Spells out control, bidi and other invisible characters, apart from those in `keep`."""

    def shown(found: re.Match[str]) -> str:
        piece = found[0]
        if found.lastgroup or piece.isprintable() or piece in keep:
            return piece
        is_seen = unicodedata.category(piece) == "Zs" or ord(piece) in _EMOJI
        return piece if is_seen else piece.encode("unicode_escape").decode()

    return text if text.isprintable() else _NOT_PLAIN.sub(shown, text)
