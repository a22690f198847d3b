"""Names the parts of a rules file that did nothing, with the likely mend."""

from collections.abc import Callable, Iterable, Iterator

from pipeline.base import pointers
from pipeline.rules.options import Rules
from pipeline.rules.patterns import PatternSet
from pipeline.rules.usage import Usage


def idle_rules(rules: Rules, usage: Usage, sample_paths: Callable[[], Iterable[str]]) -> list[str]:
    """`sample_paths` gives some of the report's paths, among which to look for a likely mend."""
    layers = [rules, *rules.overrides]
    for_paths = _distinct(pattern for one in layers for pattern in one.path_patterns())
    for_arrays = _distinct(naming.field for one in layers for naming in one.arrays)
    rows = [pattern for pattern in for_paths if pattern not in usage.path_patterns]
    arrays = [pattern for pattern in for_arrays if pattern not in usage.array_patterns]
    paths = list(sample_paths()) if rows or arrays else []
    return [
        *_advise(rows, "path", paths, below=""),
        *_advise(arrays, "array", paths, below="/*"),
        *(
            f"no element has the member {key!r}, by which the rules key an array"
            for key in _distinct(n.key for one in layers for n in one.arrays if n.key is not None)
            if key in {n.key for n in usage.namings_tried} - {n.key for n in usage.namings_applied}
        ),
        *(
            f"overrides[{index}] of the rules applied to no document"
            for index in range(len(rules.overrides))
            if index not in usage.overrides
        ),
    ]


def _advise(idle: list[str], what: str, paths: list[str], below: str) -> Iterator[str]:
    """`below` turns a pattern into one for the rows that it bears on."""
    guesses = {pattern: _guesses(pattern, is_array=bool(below)) for pattern in idle}
    candidates = PatternSet(guess + below for found in guesses.values() for guess in found)
    hits = {hit for path in paths for hit in candidates.matching(path)} if idle else set()
    spellings = {path.casefold(): path for path in paths}
    for pattern, found in guesses.items():
        mend = next((guess for guess in found if guess + below in hits), None)
        mend = mend or (None if below else spellings.get(pattern.casefold()))
        hint = f"; did you mean {mend}?" if mend and mend != pattern else ""
        yield f"the pattern {pattern} of the rules matched no {what}{hint}"


def _guesses(pattern: str, *, is_array: bool) -> list[str]:
    bare = pattern.strip().removesuffix("*").removesuffix("/")
    stems = [bare, pointers.from_dots(bare)]
    guesses = stems if is_array else [f"{stem}{end}" for stem in stems for end in ("", "/*")]
    return [guess for guess in _distinct(guesses) if guess and guess != pattern]


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
