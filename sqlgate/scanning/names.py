"""What the name of a table, a column or a key says about its contents."""

import re
from functools import lru_cache
from typing import Final

from sqlgate.catalog.model import Relation

_WORD_BREAK: Final = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|\W+")
_CREDENTIAL: Final = (
    r"\w*pass(wor|w)ds?|passphrase|passcode|pwd|pw_?hash|\w*secrets?|credentials?|t?otp|jwt|cookies?"
    r"|(api|access|private|signing|encryption|session|ssh|auth|master|licen[cs]e|activation|reset)_?keys?"
    r"|(recovery|backup|auth|authorization|reset|verification|invite|invitation|activation|login|magic)_codes?"
    r"|(access|refresh|auth|api)?tokens?|^(http_|proxy_|x_)?authorization(_headers?)?$|(basic_auth|auth_headers?)$"
    r"|(mfa|2fa|two_factor)_(seed|key|code)s?|security_answer|mnemonic|seed_phrase|session_data|dsn"
    r"|(smtp|db|mail|ftp|user|admin|proxy)_(pass|pw)|connection_string"
)
_SECRET: Final = re.compile(rf"(^|_)({_CREDENTIAL})(\d*$|_)")
_ABOUT_A_SECRET: Final = re.compile(
    r"_(at|on|id|type|count|name|policy|status|symbol|address|format|method|algorithm|version|length|scopes?"
    r"|expiry|expires|ttl|enabled|required|used|usages?|limit|consent|prices?|transfers?|balances?)$"
)
_SECRET_IN_AN_ACCOUNT: Final = re.compile(r"(^|_)(salt|pass|pw|pin|verifier)$|^(hash|digest|seed|key|nonce)$")
_ADMISSIONS: Final = re.compile(
    r"(^|_)(invit(e|ation)|reset|verification|confirmation|activation|challenge|magic_link|mfa|2fa|two_factor)s?"
    r"(_(code|key|link|request)s?)?$"
)
_CODE: Final = re.compile(r"(^|_)(code|key|pin)s?$")
_NAMES_A_THING: Final = re.compile(
    r"(^|_)(idempoten\w+|dedup\w*|cache|s3|object|storage|file|blob|image|public|publishable|primary|foreign|natural"
    r"|surrogate|business|hash|partition|sort|row|routing|external|lookup|unique)_keys?$"
)
# Personal data counts by how a name ends: billing_email holds one, and email_verified does not.
_ENDINGS: Final = {
    "card": r"credit_?card|card_?(number|num|no)|cc_?(number|num)|pan|cvv2?|cvc|(card|atm)_pin",
    "ssn": r"(ssn|social_security)(_number|_no)?",
    "national_id": r"(passport|nino|bsn|cpf|aadhaar|drivers?_licen[cs]e)(_number|_no)?"
    r"|(national|tax|taxpayer)_(id|number)",
    "bank_account": r"iban|bank_account(_number|_no)?|(account|routing)_number",
    "email": r"e_?mails?(_address|_change|_normalized|_lower)?",
    "phone": r"(phone|telephone|mobile|fax)(_number|_no|_change|_e164)?|msisdn",
    "birth_date": r"dob|date_of_birth|birth_?(date|day)|born_on",
    "person_name": r"(first|last|middle|maiden|given|family|customer|patient|employee|contact|holder)_?name|surname"
    r"|(recipient|ship_to|bill_to)_?name",
    "address": r"street(_address)?|(home|postal|billing|shipping|mailing)_address|address_?(line_?)?\d|^address"
    r"|^line_?1|street_?\d|(delivery|residential|work)_address",
    "ip_address": r"ip(_addr|_address)?",
    "salary": r"salary",
    "health": r"diagnos[ie]s|medical_(history|notes|record_number)",
}
_PERSONAL: Final = {kind: re.compile(rf"(?:^|_)(?:{ending})$") for kind, ending in _ENDINGS.items()}
_PEOPLE: Final = re.compile(r"(^|_)((user|customer|employee|patient|person|contact|member|student)s?|people|staff)$")
_ACCOUNTS: Final = re.compile(r"(^|_)((user|account|login|admin|member)s?|auth|identities|staff)$")
_LOGIN_COLUMNS: Final = frozenset({"login", "username", "user_name", "salt"})
_SESSIONS: Final = re.compile(r"(^|_)sessions?(_(store|data|attributes))?$")
_WEB: Final = re.compile(r"(^|_)(user|django|auth|login|web|http|php|spring|admin|app)_session")
_SESSION_COLUMN: Final = re.compile(r"payload|(session_)?data|sess|sid|expir\w+|user_agent|ip(_address)?")
_AUDIT: Final = re.compile(r"audit|history|versions?$|revisions?$|change_?logs?$|logged_actions")
_ROW_COPY: Final = re.compile(
    r"(old|new|before|after|previous)(_(data|row|record|values|state))?|(object|audited)_changes"
    r"|object|changes|row_data|changed_fields|serialized_data"
)
_KEY: Final = re.compile(r"(\w+_)?(key|setting|option|param|parameter|property|field|attribute|var)(_name)?|name|k")
_VALUE: Final = re.compile(r"(\w+_)?(value|val)(_\w+)?|v|data|content")
_SETTINGS: Final = re.compile(r"(^|_)(settings?|config(s|urations?)?|env|variables)$")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower().strip("_")


def is_credential(name: str) -> bool:
    return bool(_SECRET.search(_words(name))) and not _ABOUT_A_SECRET.search(_words(name))


@lru_cache(maxsize=1 << 16)
def kinds_of(name: str) -> tuple[str, ...]:
    if is_credential(name):
        return ("password",) if re.search("pass|pw", name, re.IGNORECASE) else ("secret",)
    words = _words(name)
    return tuple(kind for kind, ending in _PERSONAL.items() if ending.search(words))


def column_kinds(table: Relation, column: str) -> tuple[str, ...]:
    """`hash` is a secret in a table of accounts, and not in one of files."""
    name, table_name = _words(column), _words(table.name)
    if name in ("name", "full_name", "fullname", "display_name") and _PEOPLE.search(table_name):
        return ("person_name",)
    if name in ("raw_user_meta_data", "identity_data"):  # Supabase fills them from the identity provider
        return ("person_name",)
    if _SECRET_IN_AN_ACCOUNT.search(name) and holds_accounts(table):
        return ("secret",)
    if admits(table, column):
        return ("secret",)
    if _ROW_COPY.fullmatch(name) and _AUDIT.search(table_name):
        return ("row_copy",)
    return kinds_of(column)


def admits(table: Relation, column: str) -> bool:
    """An invitation's code lets its holder in, however short it is."""
    return _words(column) in ("code", "key", "pin") and bool(_ADMISSIONS.search(_words(table.name)))


def may_hold_codes(column: str) -> bool:
    """Only its values tell an access code from a country's."""
    return bool(_CODE.search(_words(column))) and not _NAMES_A_THING.search(_words(column))


def is_pin(column: str) -> bool:
    """Not `pin_code`, which is India's postcode."""
    return _words(column).rpartition("_")[2] == "pin"


def holds_accounts(table: Relation) -> bool:
    return bool(_ACCOUNTS.search(_words(table.name))) or not _LOGIN_COLUMNS.isdisjoint(map(_words, table.column_names))


def holds_sessions(table: Relation) -> bool:
    """Those of people who logged in, where the id is the cookie. A conference's have titles."""
    if not _SESSIONS.search(name := _words(table.name)):
        return False
    columns = {_words(column) for column in table.column_names}
    if _WEB.search(name) or any(map(_SESSION_COLUMN.fullmatch, columns)):
        return True
    return bool(_SESSIONS.match(name)) and columns.isdisjoint(("title", "name", "topic", "room", "speaker"))


def holds_settings(table: Relation) -> bool:
    return bool(_SETTINGS.search(_words(table.name)))


def is_value(table: Relation, column: str) -> bool:
    """Of a key-value table."""
    return bool(_VALUE.fullmatch(_words(column)) and keys_and_values(table)[0])


def keys_and_values(table: Relation) -> tuple[list[str], list[str]]:
    """The columns of a key-value table, in which a row's key names its value."""
    keys = [name for name in table.column_names if _KEY.fullmatch(_words(name))]
    values = [name for name in table.column_names if _VALUE.fullmatch(_words(name))]
    return (keys, values) if keys and values else ([], [])
