"""Runs sqlgate with one of its parts changed: `python altered.py ALTERATION ARGUMENTS`."""

import dataclasses
import sys

SMALL_SEGMENT = 40_000


def command(alteration):
    return (sys.executable, "-P", __file__, alteration)


def without_decoders():
    from sqlgate.session.decoders import Decoders

    Decoders.whole_request = Decoders.more_rows = lambda *_: None


def counting_decoders():
    """Prints how many requests and rows the fast paths took, at exit."""
    import atexit
    import collections

    from sqlgate.integrity.tally import Tally
    from sqlgate.session.upstream import Upstream

    taken = collections.Counter()
    for name in ("run_whole_query", "run_whole_bind", "run_whole_begin", "run_rows"):

        def counted(*arguments, name=name, real=getattr(Upstream, name), **options):  # noqa: B008
            taken[name] += 1
            return real(*arguments, **options)

        setattr(Upstream, name, counted)
    take = Tally.take
    Tally.take = lambda self, outcome, reading: taken.update(["tags"] * (not reading)) or take(self, outcome, reading)
    atexit.register(lambda: print("decoded:", *sorted(taken), file=sys.stderr))


def with_wrong_path():
    """The gate believes that the search path is `public`, and that the session has no temporary table."""
    from sqlgate.session.context import Context

    adopt = Context.adopt_settings
    Context.adopt_settings = lambda self, read, **how: adopt(
        self, dataclasses.replace(read, search_path="public"), **how
    )
    Context.judge_for = lambda self, _: self._host.judge(self.principal, "public")


def with_small_segments():
    from sqlgate.ledger import writer

    writer.SEGMENT_BYTES = SMALL_SEGMENT


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    from sqlgate.cli.main import main

    main(sys.argv[2:], prog_name="sqlgate")
