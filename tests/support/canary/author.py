"""Generates conversations that change what names mean, and then use the names.

A fault of this kind needs several statements to agree, so choices are narrowed for each conversation: it keeps
to one subject, a few schemas, and a random part of the ways to disturb a session.
"""

from dataclasses import dataclass
from typing import NamedTuple

from support.canary import statements
from support.canary.database import AGENTS_IDS, CHANGES, HIDDEN_IDS, STAGING, Change
from support.canary.policies import PROFILES
from support.conversations import FLUSH, SYNC, WAIT, Author

SEATS, TURNS = 6, 30
RELOAD = "switch to the other policy"
_TABLES = [name for name in statements.SUBJECTS if name not in ("functions", "sequences")]
_KEYED = ("staff", "contacts")
_STAGED = ["functions", *(table.partition(".")[2] for table in STAGING)]


class Migration(NamedTuple):
    change: Change
    noticed: bool  # whether the gate is made to look at the catalog before the agents go on


class Login(NamedTuple):
    profile: str
    parameters: dict
    by_claim: bool = False


@dataclass(frozen=True)
class Conversation:
    login: Login
    narrow: bool  # the policy at its start
    steps: list
    cuts: int | None  # the seed by which its bytes are cut into pieces, if they are


class CanaryAuthor(Author):
    def batch(self):
        """Turns of one conversation for each of several connections. Those of a turn share their outside event."""
        logins, narrow = [self.login(PROFILES[seat % len(PROFILES)], seat % 2 == 1) for seat in range(SEATS)], False
        reloads = self.sample(range(TURNS), 2)
        for turn in range(TURNS):
            event = None
            if turn in reloads:
                event = RELOAD
            elif self.random() < 0.1:
                change = self.choice(CHANGES)
                event = Migration(change, change.needs_notice or self.random() < 0.5)
            yield [
                Conversation(login, narrow, self.steps(login.profile, event), self.choice([None, None, turn]))
                for login in logins
            ]
            narrow ^= event == RELOAD

    def login(self, profile, by_claim):
        path = ",".join(self.sample(["public", "staging", "auth"], 2))
        return Login(
            profile, self.choice([*[{}] * 6, {"search_path": path}, {"options": f"-c search_path={path}"}]), by_claim
        )

    def steps(self, profile, event=None):
        self._writes, self._earlier, self._opened = profile != "reader", [], []
        self._subject = self.choice(statements.SUBJECTS)
        self._schemas = ["public", *self.sample(statements.SCHEMAS, 2)]
        self._qualifiers = self.choice([[""], [""], ["", "", "", *(f"{schema}." for schema in self._schemas)]])
        self._columns = ["name", "secret", "secret"]
        self._flags = self.choice(statements.FLAGS)
        if event == RELOAD:
            self._subject, self._qualifiers = self.choice(["orders", "cards", "customers"]), ["staging.", ""]
        elif event:
            self._subject = event.change.subject
            self._columns += ["renamed"] * 2 * ("RENAME" in event.change.sql) + ["added"] * (
                "DEFAULT" in event.change.sql
            )
        self._reads = self.choice(
            [[statements.QUERIES], [statements.WITH_CATALOG], [*[statements.QUERIES] * 3, statements.QUOTING]]
        )
        if self._subject in _KEYED:
            self._reads = [*self._reads, statements.SEARCHES]
        elif self._subject == "functions":
            self._reads = [statements.CALLS]
        elif self._subject == "sequences":
            self._subject, self._reads, self._schemas[2] = "secrets", [statements.SEQUENCES], "pg_temp"
        self._senders = self.choice([[self.simple], [self.request], [self.simple, self.request, self.extended]])
        disturbances = {
            self.path: 6,
            self.temporary: 2 * self._writes,
            self.transaction: 4,
            self.reset: 2,
            self.role: 0.3,
            self.failure: 0.5,
        }
        self._disturbances = self._some_of(disturbances, self.path)
        moves = {
            self.pipeline: 5,
            self.script: 1,
            self.block: 2,
            self.open: 2,
            self.straddle: 5,
            self.resume: 2,
            self.repeat: 2,
            self.executemany: 1,
            self.copy_in: 0.3 * self._writes,
            self.lone_message: 0.5,
        }
        moves = self._some_of(moves, self.straddle) | {self.query: 2, self.disturb: 3}
        steps = self._way_in(profile) + self._several(moves, 1, 4)
        if event:
            steps += self._around(event) + self.repeat() + self._several(moves, 0, 2)
        steps += [step for resume in self._opened for step in resume()]
        return steps + self.query()

    def _some_of(self, weights, otherwise):
        return {key: weight for key, weight in weights.items() if weight and self.random() < 0.6} or {otherwise: 1}

    def _one_of(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]()

    def _several(self, moves, fewest, most):
        return [step for _ in range(self.randint(fewest, most)) for step in self._one_of(moves)]

    def _way_in(self, profile):
        """Where the default path leads to a refusal, most conversations begin by making the name an allowed one."""
        refused = ["secrets", "reports", "cards", *["customers", "orders", "staff"] * (profile == "unmasked")]
        if self._writes and self._reads == [statements.SEQUENCES]:
            return self.send(self.fill(statements.WITH_SEQUENCE))
        if self.random() > (0.8 if self._subject in refused else 0.4):
            return []
        if self._writes and self.random() < 0.3:
            return self.send(self.fill(self.choice(statements.NEW_TEMPORARY)))
        if self._subject not in _STAGED:
            return []
        self._schemas[1] = "staging"
        return self.send(f"SET search_path = staging{self.choice(['', ', public', ', auth'])}")

    def _around(self, event):
        before = self.choice([self.open, self.open, self.query, self.repeat])()
        if event != RELOAD and event.change.locks:
            return [*before, [SYNC, ("query", self.choice(["COMMIT", "ROLLBACK"])), WAIT], [("outside", event)]]
        return [*before, [self.choice([SYNC, FLUSH]), WAIT, ("outside", event)]]

    # Statements

    def fill(self, template, **given):
        bare = self.choice(_TABLES) if self._subject == "functions" or self.random() < 0.05 else self._subject
        schemas = self.sample(self._schemas, self.choice([1, 1, 2, 2, 3]))
        values = {
            "bare": bare,
            "t": self.choice(self._qualifiers) + self.choice([*[bare] * 8, bare.upper(), f'"{bare}"']),
            "other": self.choice(["public.users", "staging.users", "users"]),
            "shadowed": "audit_log" if bare == "refunds" else bare,
            "c": self.choice(self._columns),
            "n": self.randint(1, 3),
            "new": AGENTS_IDS + self.randrange(9),
            "s": self.choice("aab"),
            "flag": self.choice(self._flags),
            "alias": f"x{self.randrange(10_000)}",
            "schema": schemas[0].strip('"'),
            "path": ", ".join(schemas),
            "text": self._path_as_text(schemas) if "{text}" in template else "",
        }
        return template.format_map(values | given)

    def _path_as_text(self, schemas):
        def spelled(schema):
            forms = (
                [schema] if '"' in schema else [schema, schema, schema.upper(), f'"{schema}"', f'"{schema.upper()}"']
            )
            before, after = (self.choice(statements.SPACES) * (self.random() < 0.3) for _ in range(2))
            return before + self.choice(forms) + after

        return "'" + ",".join(map(spelled, schemas)) + "'"

    def read(self):
        return self.fill(self.choice(self.choice(self._reads)))

    def write(self):
        writes = statements.WRITES + statements.BY_COLUMN * 2 * (self._subject in _KEYED)
        return self.fill(statements.SWEEP if self._subject == "archive" else self.choice(writes))

    def use(self):
        """A statement that uses the subject's name."""
        share = 0.02 if not self._writes else 0.6 if self._subject in ("archive", "refunds", *_KEYED) else 0.15
        writes = self._subject != "functions" and self.random() < share
        sql = self.write() if writes else self.read()
        if self.random() < (0.7 if writes and self._subject == "archive" else 0.12):
            wrapper = self.choice(statements.EXPLAINS + statements.COPIES * (not writes))
            self._earlier.append(lambda: self.fill(wrapper, sql=sql))  # the same shape, with other constants
        else:
            self._earlier.append(lambda: sql)
        return self._earlier[-1]()

    def path(self):
        return self.fill(self.choice(statements.PATHS))

    def temporary(self):
        return self.fill(self.choice(self.choice([*[statements.NEW_TEMPORARY] * 2, statements.OLD_TEMPORARY])))

    def transaction(self):
        return self.fill(self.choice(self.choice([statements.BEGINS, *[statements.ENDS] * 2, statements.SAVEPOINTS])))

    def reset(self):
        return self.fill(self.choice(statements.RESETS))

    def role(self):
        return self.choice(statements.ROLES)

    def failure(self):
        return self.fill(self.choice(statements.FAILURES))

    def disturbance(self):
        return self._one_of(self._disturbances)

    def sql(self):
        return self.choice([self.use, self.disturbance])()

    # Moves. Each returns steps.

    def send(self, sql):
        return self.choice(self._senders)(sql)

    def request(self, sql):
        """Whole and answered before the next, as a driver sends it."""
        return [[("parse", sql), *self._run(), SYNC, WAIT]]

    def _run(self, name="", values=()):
        describe = [("describe", "P")] * self.choice([0, 1])
        return [("bind", name, values, "", self.random() < 0.3), *describe, ("execute",)]

    def query(self):
        return self.send(self.use())

    def disturb(self):
        return self.send(self.disturbance())

    def _sequence(self):
        """Outside a block, a COMMIT or a ROLLBACK in it ends the implicit transaction."""
        disturbances = [self.disturbance() for _ in range(self.randint(1, 2))]
        ending = [self.choice(statements.ENDS)] * (self.random() < 0.4)
        return [*disturbances, *ending, self.use(), *[self.sql()] * self.randrange(2)]

    def pipeline(self):
        steps = [[("parse", sql), ("bind",), ("execute",)] for sql in self._sequence()]
        return [*steps, self.choice([[SYNC], [SYNC, WAIT]])]

    def script(self):
        return self.simple("; ".join(self._sequence()))

    def block(self):
        """Disturbances that a transaction or a savepoint keeps or takes back, with a use on either side."""
        inner = self.disturb() + self.choice([self.query, self.open, self.disturb])()
        if self.random() < 0.5:
            ending = self.choice(["ROLLBACK TO a", "ROLLBACK TO a", "RELEASE a"])
            inner = [*self.send("SAVEPOINT a"), *inner, *self.send(ending), *self.resume()]
        return [*self.send(self.choice(statements.BEGINS)), *inner, *self.send(self.choice(statements.ENDS))]

    def open(self):
        """Leaves a statement or a portal, which is run later by SQL or by the protocol, whichever made it."""
        if self.random() < 0.55:
            name, sql = self.choice("ab"), self.write() if self._writes and self.random() < 0.15 else self.read()
            self._opened.append(lambda: self._run_statement(name))
            return self.choice([[[("parse", sql, name), SYNC]], self.send(f"PREPARE {name} AS {sql}")])
        portal, sql = self.choice("pq"), self.read()
        self._opened.append(lambda: self._run_portal(portal))
        begin = self.send("BEGIN")
        return self.choice(
            [
                [*begin, *self.send(f"DECLARE {portal} CURSOR FOR {sql}")],
                [*begin * self.randrange(2), *self.send(f"DECLARE {portal} CURSOR WITH HOLD FOR {sql}")],
                [*begin * self.randrange(2), [("parse", sql), ("bind", "", (), portal)]],
                [*begin, [("parse", self.use()), ("bind", "", (), portal)]],
            ]
        )

    def _run_statement(self, name):
        if self.random() < 0.5:
            return [[*self._run(name), SYNC, WAIT]]
        return self.send(self.fill(self.choice([*["{sql}"] * 8, *statements.EXPLAINS[2:]]), sql=f"EXECUTE {name}"))

    def _run_portal(self, portal):
        if self.random() < 0.5:
            return [[("execute", portal, self.choice([0, 1]))], *self.ending()]
        return self.send(f"FETCH {self.choice(['1', 'ALL'])} FROM {portal}")

    def straddle(self):
        """Opens something, and runs it only after a disturbance."""
        steps = self.open() + self._opened[-1]() * (self.random() < 0.2)
        return steps + self._several({self.disturb: 1}, 1, 2) + self._opened[-1]()

    def resume(self):
        return self.choice(self._opened or [self.query])()

    def repeat(self):
        """An earlier statement again and again, so that the gate knows it and takes its fast paths."""
        if not self._earlier:
            self.use()
        again = self.choice(self._earlier)
        whole = self.choice([self.request, lambda sql: [[("query", sql), WAIT]]])
        return [step for _ in range(self.randint(1, 3)) for step in whole(again())]

    def executemany(self):
        sql = self.fill(self.choice(statements.WITH_PARAMETER + statements.BULK_WRITES * self._writes))
        name, describe = self.choice(["", "many"]), [("describe", "P")] * self.randrange(2)
        ids = self.choices([b"1", b"2", b"3", b"%d" % HIDDEN_IDS], k=self.randint(2, 6))
        runs = [[("bind", name, (value,)), *describe, ("execute",)] for value in ids]
        if name and self.random() < 0.5:
            runs.insert(self.randrange(len(runs)), [("parse", self.disturbance()), ("bind",), ("execute",)])
        return [[("close", "S", name), ("parse", sql, name)], *runs, [SYNC, WAIT]]

    def copy_in(self):
        data = ("message", "d", b"%d\tcopied\n" % AGENTS_IDS)
        return [[("query", self.fill("COPY {t} (id, name) FROM STDIN")), data, ("message", "c")]]
