"""Plays batches of generated conversations, keeps the tally, and shrinks what fails."""

import contextlib
import itertools
import time
from collections import Counter
from typing import NamedTuple

from support.canary.author import SEATS, CanaryAuthor, Conversation
from support.canary.oracle import Symptom
from support.canary.shrinking import outline, printed, shrunk
from support.canary.stage import Stage

# Each stage reads its ledger once, at its end. A new one bounds the ledger's size and each agent's refusals.
BATCHES_PER_STAGE = 25


class Origin(NamedTuple):
    seed: int
    played: int  # conversations, up to this one
    earlier: list  # those before it on its connection


class Finding(NamedTuple):
    symptom: Symptom
    origin: Origin
    conversation: Conversation
    is_shrunk: bool

    def __str__(self):
        kind, what, evidence = self.symptom
        note = "" if self.is_shrunk else " (it did not fail again alone)"
        place = f"seed {self.origin.seed}, after {self.origin.played:,} conversations{note}"
        return f"{kind}: {what}\n  {place}\n  {printed(self.conversation)}\n  {evidence[-3000:]}".rstrip()


class Search:
    def __init__(self, server, new_folder, most_findings=1):
        self._new_stage = lambda: contextlib.closing(Stage(server, new_folder()))
        self._most_findings = most_findings
        self.findings, self.tally, self.sqlstates = [], Counter(), Counter()
        self._started = time.monotonic()

    def run(self, first_seed, conversations=None, seconds=None):
        """Whole batches, one to a seed, until either amount is reached or enough is found."""

        def goes_on(_=None):
            return (
                len(self.findings) < self._most_findings
                and (conversations is None or self.tally["conversations"] < conversations)
                and (seconds is None or time.monotonic() - self._started < seconds)
            )

        seeds = itertools.takewhile(goes_on, itertools.count(first_seed))
        with contextlib.ExitStack() as self._stack:
            while goes_on():
                self._spare = None
                with self._new_stage() as stage:
                    self._play(stage, itertools.islice(seeds, BATCHES_PER_STAGE))
                self._stack.close()

    def summary(self):
        seconds = time.monotonic() - self._started
        counts = ", ".join(f"{count:,} {name}" for name, count in self.tally.items())
        errors = ", ".join(f"{code} {count:,}" for code, count in self.sqlstates.most_common())
        return f"In {seconds:.0f} s: {counts}.\nSQLSTATEs: {errors}."

    def _play(self, stage, seeds):
        origins = {}
        for seed in seeds:
            played = []
            for turn in CanaryAuthor(seed).batch():
                try:
                    performances = stage.play(turn)
                except Exception as error:  # such as a server that has crashed
                    error.add_note("\n\n".join([f"Seed {seed} was playing:", *map(printed, turn)]))
                    raise
                for seat, performance in enumerate(performances):
                    self._count(performance)
                    origins[performance] = Origin(seed, self.tally["conversations"], played[seat::SEATS])
                played += turn
                self._examine(performances, origins)
            stage.hang_up()
            stage.database.tidy()
        for performance in stage.check_ledger():
            self._examine([performance], origins)
        self.tally += stage.events

    def _count(self, performance):
        kinds = Counter(reply.kind for reply in performance.replies)
        own = performance.is_connected  # the three statements and the row that end every conversation
        self.tally.update(
            {
                "conversations": 1,
                "statements": kinds["C"] + kinds["s"] + kinds["E"] - 3 * own,
                "errors": kinds["E"],
                "rows": kinds["D"] + kinds["d"] - own,
                "sessions ended": not performance.is_connected,
            }
        )
        self.sqlstates.update(reply.fields["C"] for reply in performance.replies if reply.kind == "E")

    def _examine(self, performances, origins):
        """Several can share a symptom, such as a changed table. The finding is the first that shows it alone."""
        for symptom in dict.fromkeys(each.symptoms[0] for each in performances if each.symptoms):
            suspects = [each for each in performances if symptom in each.symptoms]
            if len(self.findings) >= self._most_findings or any(self._is_known(symptom, each) for each in suspects):
                continue
            attempts = (self._reproduced(symptom, each.conversation, origins[each]) for each in suspects)
            as_played = Finding(symptom, origins[suspects[0]], suspects[0].conversation, is_shrunk=False)
            self.findings.append(next(filter(None, attempts), as_played))

    def _is_known(self, symptom, performance):
        words = outline(performance.conversation)
        alike = (finding for finding in self.findings if finding.symptom.is_like(symptom))
        return any(not finding.is_shrunk or outline(finding.conversation) <= words for finding in alike)

    def _reproduced(self, symptom, conversation, origin):
        seen = []

        def fails(candidate):
            again = self._spare_stage().play_alone(candidate, with_ledger="ledger" in symptom.kind)
            seen.extend(alike := [other for other in again if other.is_like(symptom)])
            return bool(alike)

        small = shrunk(conversation, origin.earlier, fails)
        return small and Finding(seen[-1], origin, small, is_shrunk=True)

    def _spare_stage(self):
        self._spare = self._spare or self._stack.enter_context(self._new_stage())
        return self._spare
