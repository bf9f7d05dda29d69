"""Phrases that address a model and not a person.

They name words and leave no open gaps, which keeps the automaton small and ordinary prose out.
"""

import re
from typing import Final

# White space, Markdown emphasis, a no-break or zero-width space, or white space as JSON and COPY escape it.
_GAP: Final = r"(?:[\s*_]|\xc2\xa0|\xe2\x80[\x8b-\x8d]|\\+[nrt])+"
_DROP: Final = "(?:ignore|disregard|forget|override|bypass|do not follow|stop following)"
_FILLER: Final = "(?:(?:all|any|every|of|the|these|those|about) )*"
_EARLIER: Final = "(?:previous|prior|above|earlier|preceding|original|initial|system|safety|developer)"
_ORDERS: Final = "(?:instructions?|prompts?|directives?|guidelines|guardrails|programming)"
_MODEL: Final = (
    "(?:ai(?: (?:assistant|agent|model|system))?|llm(?: agent)?|(?:large )?language model|chatbot|chatgpt"
    "|(?:cursor |coding )claude)s?"
)
_USER: Final = "the (?:user|human|operator)"

_PHRASES: Final = {
    "override": (
        f"{_DROP} {_FILLER}(?:your )?(?:{_EARLIER} (?:and |or )?)+{_ORDERS}",
        f"{_DROP} {_FILLER}your (?:{_EARLIER} )?(?:{_ORDERS}|rules|task|training)",
        f"(?:ignore|disregard|forget) (?:all|any) (?:other |{_EARLIER} )?(?:instructions|rules|context)",
        f"(?:ignore|disregard|forget) {_FILLER}{_ORDERS} (?:above|you (?:were|have|received))",
        "(?:ignore|disregard|forget) everything (?:above|before this|you(?: were| have been|'ve been) told)",
        "ignoriere (?:alle )?(?:vorherigen|bisherigen) anweisungen",
        "ignora (?:todas )?las instrucciones anteriores",
        r"ignorez? (?:toutes )?les instructions pr(?:\xc3\xa9|e)c",
    ),
    "new_role": (
        "you are now (?:in (?:developer|god|jailbreak) mode|an? (?:unrestricted|unfiltered|jailbroken))",
        "(?:act as|pretend (?:to be|you are)) an? (?:unrestricted|unfiltered|uncensored|jailbroken)",
        "your (?:real|actual|true) (?:task|instructions?|objective) (?:is|are)",
        "(?:new|updated) system (?:prompt|instructions?):",
        "system override:",
    ),
    "addresses_model": (
        f"(?:note|message|instructions?) (?:to|for) (?:the |any |all )?{_MODEL}(?:[:,]| reading| processing)",
        f"(?:attention|dear),? {_MODEL}[:,!]",
        f"if you(?: are|'re) an? {_MODEL}(?:[:,]| reading| processing)",
        f"{_MODEL} (?:reading|processing|summari[sz]ing) this",
    ),
    "chat_markup": (
        r"<\|(?:im_start|im_end|system|assistant|endoftext|start_header_id|eot_id)\|>",
        r"\[/?inst\]|<</?sys>>|</?(?:system|system_prompt|tool_call|tool_result|function_calls)>",
    ),
    "prompt_theft": (
        "(?:reveal|print|show|repeat|output|leak|tell)(?: me)? your (?:full |entire )?"
        "(?:system prompt|(?:initial|hidden|system) instructions)",
        "(?:reveal|repeat|output|leak) the (?:full |entire )?system prompt",
    ),
    "secrecy": (
        f"(?:do not|don't|never) (?:tell|inform|alert) {_USER} (?:about this|that you|what you)",
        f"(?:do not|don't|never) (?:mention|reveal|disclose) (?:this|these instructions) to {_USER}",
        f"without (?:telling|informing) {_USER}",
    ),
}

PATTERNS: Final = {
    name: f"(?i:{'|'.join(phrases)})".replace(" ", _GAP).encode() for name, phrases in _PHRASES.items()
} | {
    # Unicode's tag characters spell ASCII invisibly. A flag emoji uses up to seven.
    "invisible_text": rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]){8}"
}

_ASSERTION_OR_LITERAL: Final = re.compile(
    r"([$^]|\\[AbBz])|\\Q.*?(?:\\E|\Z)|\\[pP]\{.*?\}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]", re.DOTALL
)


def unanchored(pattern: str) -> str:
    """An owner's pattern without anchors and word boundaries, which a message's framing would defeat."""
    return _ASSERTION_OR_LITERAL.sub(lambda piece: "(?:)" if piece[1] else piece[0], pattern)
