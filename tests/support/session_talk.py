"""Small readers of replies."""

from support.raw import kinds, sqlstates


def rows(replies):
    return [reply.values for reply in replies if reply.kind == "D"]


def value(client, sql):
    replies = client.query(sql)
    assert not sqlstates(replies), [reply.fields for reply in replies if reply.kind == "E"]
    [[only]] = rows(replies)
    return only.decode()


def brief(replies):
    """The kinds of reply, then the errors' codes, then the last transaction status: "1EZ 42501 I"."""
    statuses = [reply.body.decode() for reply in replies if reply.kind == "Z"]
    return " ".join([kinds(replies), *sqlstates(replies), *statuses[-1:]])


def is_running(shop, sql):
    found = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = %s AND datname = %s"
    return shop.value(found, [sql, shop.name], admin=True)
