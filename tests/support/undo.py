"""The undo's engine on rows taken from table diffs, with no gate."""

from collections import Counter
from contextlib import closing

from sqlgate.rows.model import TEXT_SETTINGS, ChangedRows, TableRows
from sqlgate.rows.pairing import by_key
from sqlgate.undo.database import Database
from sqlgate.undo.engine import Choices, Undo
from sqlgate.undo.plan import Source

_TABLES = """
    SELECT c.oid, nspname, relname, c.oid::regclass::text, relkind = 'p',
        ARRAY(SELECT ARRAY[attname::text, format_type(atttypid, atttypmod)] FROM pg_attribute
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        ARRAY(SELECT attname::text FROM pg_constraint, pg_attribute
            WHERE conrelid = c.oid AND contype = 'p' AND attrelid = c.oid AND attnum = ANY (conkey))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s AND relkind IN ('r', 'p') AND NOT relispartition ORDER BY c.oid"""

BILLS = """
    CREATE TABLE item (id int PRIMARY KEY);
    CREATE TABLE bill (id int PRIMARY KEY, total int NOT NULL DEFAULT 0, memo text);
    CREATE TABLE line (id int PRIMARY KEY, bill int REFERENCES bill ON DELETE CASCADE, item int REFERENCES item,
        amt int, note text);
    CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE bill SET total = total - old.amt WHERE id = old.bill;
        UPDATE bill SET total = total + new.amt WHERE id = new.bill; RETURN NULL; END $$;
    CREATE TRIGGER keep AFTER INSERT OR UPDATE OR DELETE ON line FOR EACH ROW EXECUTE FUNCTION keep();
    INSERT INTO item VALUES (1), (2); INSERT INTO bill VALUES (1), (2);
    INSERT INTO line VALUES (1, 1, 1, 10), (2, 1, 2, 90)"""


class Site:
    """One schema. `did` stands for an agent's transaction, and `run` for anybody else's."""

    def __init__(self, shop, owner, schema):
        self.shop, self.owner, self.schema, self.sources = shop, owner, schema, []

    def run(self, sql):
        return self.owner.execute(sql)

    def rows(self, sql):
        return self.run(sql).fetchall()

    def contents(self):
        return {kept.name: rows for kept, rows in self._read()}

    def did(self, sql, named=None, written=None):
        before = self.contents()
        with self.owner.transaction():
            self.run(sql)
            ((xid,),) = self.rows("SELECT pg_current_xact_id()::text")
        tables = []
        for kept, now in self._read():
            was = before.get(kept.name, Counter())
            kept.pairs = by_key((was - now).elements(), (now - was).elements(), kept.columns, kept.key)
            tables += [kept] * bool(kept.pairs)
        names = [kept.full_name for kept in tables if kept.name in (named or sql)]
        written = written and {f"{self.schema}.{table}": columns for table, columns in written.items()}
        self.sources.insert(0, Source(ChangedRows(tables), names, written=written, xid=int(xid)))

    def preview(self, url=None, **choices):
        with closing(Database(url or self.url)) as database:
            undo = Undo(database, self.sources, Choices(**choices), writes=False)
            undo.require_rights_to_write()
            return undo.plan

    def undo(self, url=None, **choices):
        """The plan, and what was restored, or None."""
        with closing(Database(url or self.url)) as database, closing(Database(url or self.url)) as witness:
            undo = Undo(database, self.sources, Choices(**choices), writes=True)
            if restored := undo.carry_out(witness):
                database.ask("COMMIT")
            return undo.plan, restored

    @property
    def url(self):
        return f"{self.shop.url}?options=-csearch_path%3D{self.schema}"

    def _read(self):
        with self.owner.transaction(force_rollback=True):
            for name, value in TEXT_SETTINGS.items():
                self.owner.execute("SELECT set_config(%s, %s, true)", [name, value])
            found = []
            for oid, schema, name, quoted, is_parted, columns, key in self.owner.execute(_TABLES, [self.schema]):
                rows = self.run(f"SELECT ROW(t.*)::text FROM {'' if is_parted else 'ONLY'} {quoted} t")
                kept = TableRows(oid, schema, name, *map(tuple, zip(*columns, strict=True)), tuple(key), [])
                found.append((kept, Counter(text.encode() for (text,) in rows)))
            return found


def doubts(plan):
    return {(one.table.relation.name, one.row[0]): reason for one, reason in plan.doubts.items()}


def conflicts(plan):
    """Each one's reason, by table and first column."""
    return {(one.table.relation.name, one.row[0]): one.conflict for one in plan.conflicts()}
