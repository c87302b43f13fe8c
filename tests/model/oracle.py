"""What a pipeline should give, by the manual alone, and the checks of what it did give.

Each source and stage changes a `Stream`, which says which leaves there are and how often, but nothing of their order.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from tests.model.data import MOST_SOURCES

CHUNK = 256  # the most items that a stage reads at once
# A shuffle buffer delays an item by its size on average, and seldom by more than this many times that.
_DELAY = 6


class Mismatch(AssertionError):
    """The library did not do what the model says."""


def require(condition, message):
    if not condition:
        raise Mismatch(message)


@dataclass(frozen=True)
class Conditions:
    """How a pipeline is run. The lists have an entry for each layout that the epoch has had, the present one last."""

    uneven: str = "keep"
    world_sizes: tuple = (1,)
    batch_sizes: tuple = (1,)
    workers: int = 1  # of torch's DataLoader
    evened: bool = False  # the source pads or drops samples, as it does where the count is fixed


@dataclass
class Group:
    """The leaves of one source. A round holds each as often as its weight says; a finite pass has `rounds`."""

    source: int
    keys: dict  # each leaf's "__key__"
    weights: dict  # by key. A fraction may be rounded either way, anew in each round.
    total: int | None  # the leaves in a round; None once that depends on the rounding
    rounds: float = 1
    lost: float = 0  # the most that a pass may leave out
    added: float = 0  # the most padding and stand-ins in a pass
    held: int = 0  # the most that wait in buffers while later ones overtake them
    even: bool = True  # every rank has an equal share of each round, and gives all of it

    def fewest(self, leaf):
        return math.floor(self.weights[self.keys[leaf]])

    def most(self, leaf):
        return math.ceil(self.weights[self.keys[leaf]])

    def at_least(self, rounds):
        return Counter({leaf: self.fewest(leaf) * rounds for leaf in self.keys})

    def at_most(self, rounds):
        return Counter({leaf: self.most(leaf) * rounds for leaf in self.keys})

    @property
    def shortest_round(self):
        return sum(map(self.fewest, self.keys)) if self.total is None else self.total

    @property
    def longest_round(self):
        return sum(map(self.most, self.keys)) if self.total is None else self.total

    def replace_leaves(self, results):
        """`results` has what becomes of each leaf."""
        changes = {leaf: len(result) - 1 for leaf, result in results.items() if len(result) != 1}
        if self.total is not None and all(self.fewest(leaf) == self.most(leaf) for leaf in changes):
            self.total += sum(change * self.most(leaf) for leaf, change in changes.items())
        else:
            self.total = None
        self.keys = {new: self.keys[leaf] for leaf, result in results.items() for new in result}


@dataclass
class Stream:
    """What is known of the items after some stage."""

    conditions: Conditions
    groups: list
    shape: str = "samples"  # or "batches" of samples, packed "rows", or "nested" batches of either
    width: int = 1  # the most leaves in an item
    widest: int = 1  # the most in any item that a stage or a mix has read
    fixed: bool = True  # the manual's "count stays fixed"
    endless: bool = False
    length: tuple | None = None  # the least and most that len() may say
    least: float = 0  # no rank has fewer items than this in a pass
    streamed: bool = False
    token_rows: bool = False  # a source is a token set
    skips: bool = False  # a source has errors="skip"
    cuts_endless: bool = False  # there is a take of an endless stream
    history: list = field(default_factory=list)  # the names of the stages so far

    @property
    def size(self):
        return sum(group.longest_round for group in self.groups)

    @property
    def needs_agreement(self):
        """Whether ranks, if there are several, must agree on the end of a pass."""
        return self.conditions.uneven != "keep" and not self.endless and (self.length is None or self.skips)

    def count_depends_on_data(self):
        self.fixed = False
        self.length = None

    def replace_leaves(self, function, fan_out=1):
        """Each leaf becomes those of `function(leaf, key)`, which are `fan_out` at most."""
        for group in self.groups:
            results = {leaf: function(leaf, key) for leaf, key in group.keys.items()}
            gone = sum(group.most(leaf) for leaf, result in results.items() if not result)
            if gone:
                self.least = max(0, self.least - gone * group.rounds - group.added)
            group.replace_leaves(results)
            group.lost *= fan_out
            group.added *= fan_out
            group.held *= fan_out
            group.even = False


def _of(group, leaves):
    return [leaf for leaf in leaves if leaf % MOST_SOURCES == group.source]


def _spare(stream, group):
    """Padding and stand-ins that cannot be told from real leaves."""
    return 0 if stream.conditions.uneven == "mask" else group.added


def _show(leaves):
    return sorted(leaves)[:8]


def check_known(stream, leaves):
    strangers = set(leaves).difference(*(group.keys for group in stream.groups))
    require(not strangers, f"leaked: {len(strangers)} leaves that do not belong here, such as {_show(strangers)}")


def check_epoch(stream, leaves, cut_short=False):
    """`leaves` are all that a finite epoch gave, over all ranks. If it was `cut_short`, any may be missing."""
    check_known(stream, leaves)
    for group in stream.groups:
        if group.rounds == math.inf:
            continue
        seen = Counter(_of(group, leaves))
        expected = group.at_least(group.rounds)
        extra = seen - group.at_most(group.rounds)
        missing = expected - seen
        require(
            cut_short or missing.total() <= group.lost,
            f"lost: {missing.total()} of {expected.total()} leaves, such as {_show(missing)}; {group.lost} may be",
        )
        require(
            extra.total() <= _spare(stream, group),
            f"repeated: {extra.total()} of {expected.total()} leaves, such as {_show(extra)}; "
            f"{_spare(stream, group)} may be",
        )
        # With fractional weights, only the total can show that a copy is missing or too many.
        least = group.shortest_round * group.rounds - group.lost
        most = group.longest_round * group.rounds + _spare(stream, group)
        require(cut_short or seen.total() >= least, f"lost: {seen.total()} leaves came, and at least {least} should")
        require(seen.total() <= most, f"repeated: {seen.total()} leaves came, and at most {most} should")


def check_not_ahead(stream, layouts):
    """No leaf comes more often than the rounds that the furthest rank can have begun.

    `layouts` has, for each layout that the stream has had, each rank's batches.
    """
    for group in stream.groups:
        if not group.even or group.shortest_round < max(map(len, layouts)):
            continue
        seen = Counter()
        progress = 0.0
        for ranks in layouts:
            given = [_of(group, [leaf for batch in rank for leaf in batch.leaves + batch.fillers]) for rank in ranks]
            progress += (max(map(len, given)) + group.held + 1) / (group.shortest_round // len(ranks))
            seen.update(_of(group, [leaf for rank in ranks for batch in rank for leaf in batch.leaves]))
        rounds = math.ceil(progress)
        extra = seen - group.at_most(rounds)
        require(
            extra.total() <= _spare(stream, group) * rounds,
            f"repeated: {_show(extra)} came too often for {rounds} rounds",
        )


def _round_ends(group, leaves, spare):
    """For each round in one reader's leaves, a place at or after its end: where leaves come once too often."""
    ends = []
    seen = Counter()
    repeats = 0
    for place, leaf in enumerate(leaves):
        repeats += seen[leaf] >= group.most(leaf)
        if repeats > spare:
            ends.append(place)
            seen = Counter()
            repeats = 0
        seen[leaf] += 1
    return ends


def check_rounds(stream, readers):
    """Once every reader of an endless stream is past round k, each leaf has come k times its weight."""
    for group in stream.groups:
        if group.held or math.inf in (group.lost, group.added):
            continue
        given = [_of(group, leaves) for leaves in readers]
        ends = [_round_ends(group, leaves, _spare(stream, group)) for leaves in given]
        for rounds, places in enumerate(zip(*ends), 1):
            seen = Counter(leaf for leaves, place in zip(given, places) for leaf in leaves[:place])
            missing = group.at_least(rounds) - seen
            require(
                missing.total() <= group.lost * rounds,
                f"lost or repeated: {missing.total()} leaves, such as {_show(missing)}, had not come {rounds} times "
                "when every reader had begun another round",
            )


def _out_of_turn(group, leaves, tolerance):
    """The leaves that were late, and those that were early, in the last two rounds' worth of `leaves`."""
    shortest = group.shortest_round
    longest = group.longest_round
    start = len(leaves) - 2 * longest
    seen = Counter(leaves[:start])
    late = set()
    early = set()

    def is_late(leaf, place):
        return group.fewest(leaf) and place >= (seen[leaf] // group.fewest(leaf) + 1) * longest + tolerance

    for place, leaf in enumerate(leaves[start:], start):
        if is_late(leaf, place):
            late.add(leaf)
        if place < seen[leaf] // group.most(leaf) * shortest - tolerance:
            early.add(leaf)
        seen[leaf] += 1
    late.update(leaf for leaf in group.keys if is_late(leaf, len(leaves)))
    return late, early


def _next_leaves(batches, count):
    leaves = []
    for batch in itertools.islice(batches, 100 * count):
        leaves += batch.leaves
        if len(leaves) >= count:
            return leaves
    raise Mismatch("lost: the stream gives little but padding")


def check_levels_out(earlier, stream, before, batches):
    """One reader takes over an endless stream that has given the leaves `before`, and must get it level.

    It first makes up for the ranks that were behind. From then on, a leaf's k-th coming lies in the k-th round's
    worth of leaves, or with a weight of w, its k-th w comings do. One that was ever lost stays a round late, and one
    that was repeated stays a round early.
    `earlier` describes the stream under the layouts that gave `before`.
    """
    leaves = list(before)
    pending = [pair for pair in zip(earlier.groups, stream.groups) if math.inf not in (pair[0].lost, pair[0].added)]
    while pending:
        # Longer each time, so that a long wait is not judged thousands of times.
        leaves += _next_leaves(batches, max(8, stream.size // 2, (len(leaves) - len(before)) // 4))
        check_known(stream, leaves)
        for old, group in list(pending):
            old_leaves = _of(group, before)
            all_leaves = _of(group, leaves)
            drained = len(all_leaves) - len(old_leaves)
            require(
                len(leaves) - len(before) < 10 * stream.size * (drained + 20),
                f"lost: source {group.source} gives next to nothing",
            )
            if drained < 2 * group.longest_round:
                continue
            old_passes = max(Counter(old_leaves).values(), default=0) // group.rounds + 2
            new_passes = drained // max(1, group.shortest_round) // group.rounds + 1
            lost = old.lost * old_passes + group.lost * new_passes
            added = _spare(earlier, old) * old_passes + _spare(stream, group) * new_passes
            late, early = _out_of_turn(group, all_leaves, _DELAY * old.held + lost + added)
            if len(late) <= lost and len(early) <= added:
                pending.remove((old, group))
                continue
            # Each rank may have read a chunk ahead, which is many rounds of small data.
            read_ahead = 2 * CHUNK * earlier.widest * sum(earlier.conditions.world_sizes) + _DELAY * old.held
            require(
                drained < 8 * len(old_leaves) + 8 * group.longest_round + read_ahead,
                f"lost or repeated: of {len(group.keys)} leaves, {len(late)} stay late, such as {_show(late)}, "
                f"and {len(early)} stay early, such as {_show(early)}",
            )


def check_length(stream, length, steps):
    """`length` is what len() said, or None if it raised; `steps` is how many batches a whole pass had."""
    require(steps, "length: a pass was empty without an error")
    require(length is not None or not stream.fixed, "length: there is no len(), although the count is fixed")
    require(length in (None, steps), f"length: len() is {length}, but the pass had {steps} batches")
    if stream.length and length is not None:
        least, most = stream.length
        require(least <= steps <= most, f"length: the pass had {steps} batches, and should have {least} to {most}")
