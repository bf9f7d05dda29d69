"""Cuts a failing conversation down to the steps that matter, and prints it."""

import re
from dataclasses import replace

from support.canary.author import RELOAD
from support.canary.client import CLEAN_UP
from support.conversations import FLUSH, SYNC, WAIT

_NAMED = {SYNC: "Sync", FLUSH: "Flush", WAIT: "(wait)"}
_WITH_TEXT = ("query", "parse", "outside")
_TELLING = re.compile(r"ROLE|SEARCH_PATH|TEMP|DISCARD|ROLLBACK|COMMIT|EXECUTE|FETCH|EXPLAIN|MIGRATION|POLICY|\v")


def shrunk(conversation, earlier, fails):
    """None if it cannot be made to fail again. `earlier` are the conversations before it on its connection."""
    history = [step for other in earlier for step in other.steps + CLEAN_UP if step[-1][0] != "outside"]
    attempts = (replace(conversation, steps=before + conversation.steps) for before in ([], [], history))
    if (conversation := next(filter(fails, attempts), None)) is None:
        return None
    for plainer in ({"cuts": None}, {"narrow": False}, {"login": conversation.login._replace(parameters={})}):
        if (simpler := replace(conversation, **plainer)) != conversation and fails(simpler):
            conversation = simpler
    size, before = len(conversation.steps), None
    while size > 1 or conversation != before:
        size, before = (size + 1) // 2, conversation
        for start in reversed(range(0, len(conversation.steps), size)):
            shorter = replace(conversation, steps=conversation.steps[:start] + conversation.steps[start + size :])
            if shorter.steps and fails(shorter):
                conversation = shorter
    return conversation


def outline(conversation):
    """What it does to the session. A conversation that does all that a known failure does is probably the same."""
    texts = (str(message[1]) for step in conversation.steps for message in step if message[0] in _WITH_TEXT)
    return {word for text in texts for word in _TELLING.findall(text.upper())}


def printed(conversation):
    profile, parameters, by_claim = conversation.login
    profile += " with claims" * by_claim
    heading = f"as {profile}, under the {'narrow' if conversation.narrow else 'wide'} policy"
    heading += f", logged in with {parameters}" * bool(parameters)
    heading += f", sent in pieces by seed {conversation.cuts}" * (conversation.cuts is not None)
    return "\n    ".join([heading, *(", ".join(map(_message, step)) for step in conversation.steps)])


def _message(message):
    builder, *arguments = message
    if builder != "outside":
        return _NAMED.get(message) or " ".join([builder.capitalize(), *map(repr, arguments)])
    [event] = arguments
    return f"({event})" if event == RELOAD else f"(the owner runs {event.change.sql!r}{', noticed' * event.noticed})"
