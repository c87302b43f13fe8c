"""Which files of one folder form a sample."""

from collections import Counter, defaultdict

from shardflow.fields.base import IMAGE
from shardflow.writer.recognition.names import stem_and_field
from shardflow.writer.recognition.pairs import is_companion_word

Files = dict[str, str]  # field -> file name


def _shared_beginnings(stems: set[str]) -> set[str]:
    """The "0" of "0.left" and "0.right", but not the "john" of "john.doe" and "john.smith": field names recur."""
    middles: dict[str, set[str]] = defaultdict(set)
    for stem in stems:
        first, _, middle = stem.partition(".")
        if middle[:1].isalpha() and not (first.istitle() and first.isalpha() and middle.istitle()):  # a person's name
            middles[first].add(middle.lower())
    counts = Counter(middle for found in middles.values() for middle in found)

    def names_fields(first: str) -> bool:
        found = middles[first]
        if len(middles) == 1:
            return first.isdigit() or any(map(is_companion_word, found))
        return 2 * sum(2 * counts[middle] > len(middles) for middle in found) > len(found)

    whole = [first for first, found in middles.items() if len(found) > 1 and names_fields(first)]
    return set(middles) if 2 * len(whole) >= len(middles) else set()


def group(names: list[str], one_image_each: bool) -> list[tuple[str, Files]]:
    parts = {name: stem_and_field(name) for name in names}
    stems = {stem for stem, _ in parts.values()}
    stems |= _shared_beginnings(stems)
    groups: dict[str, list[Files]] = defaultdict(lambda: [{}])
    for name in sorted(names, key=lambda name: (parts[name][1] not in IMAGE, name)):
        stem, field = parts[name]
        # "7.left.png" belongs to "7.cls" if there is such a file. "take 2.0.mp3" is a sample of its own.
        first, _, middle = stem.partition(".")
        if middle[:1].isalpha() and first in stems and not (one_image_each and field in IMAGE):
            stem = first
            field = f"{middle.lower()}.{field}"
        if field in groups[stem][-1] or (one_image_each and field in IMAGE and groups[stem][-1]):
            groups[stem].append({})
        groups[stem][-1][field] = name
    return [(stem, files) for stem in sorted(groups) for files in groups[stem]]
