"""What a client sees of a statement, in a form that can be compared between databases."""

from support import raw


def seen(client, sql, *, extended=False, fields="C"):
    """Column names and types, rows, tags, and the given fields of errors and notices."""
    if extended:
        replies = client.exchange(raw.parse(sql), raw.bind(), raw.describe("P"), raw.execute(), raw.message("S"))
    else:
        replies = client.query(sql)
    return [_brief(reply, fields) for reply in replies if reply.kind not in "12"]


def _brief(reply, fields):
    if reply.kind in "EN":
        return reply.kind, *(reply.fields.get(code) for code in fields)
    if reply.kind == "T":
        columns, rest = [], reply.body[2:]
        while rest:
            name, _, rest = rest.partition(b"\0")
            columns.append((name, int.from_bytes(rest[6:10])))
            rest = rest[18:]
        return reply.kind, columns
    return reply
