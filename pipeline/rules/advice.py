"""Names the parts of a rules file that did nothing, with the likely mend."""

from collections.abc import Callable, Iterable, Iterator, Set

from pipeline.base import pointers
from pipeline.rules.options import Rules
from pipeline.rules.patterns import PatternSet


def idle_rules(
    rules: Rules, used: Set[tuple[str, str | int]], sample_paths: Callable[[], Iterable[str]]
) -> list[str]:
    """`used` is what `BatchRules` noted; `sample_paths` gives some of the report's paths."""
    layers = [rules, *rules.overrides]
    rows = [
        p
        for p in _distinct(p for one in layers for p in one.path_patterns())
        if ("row", p) not in used
    ]
    arrays = [
        p
        for p in _distinct(n.field for one in layers for n in one.arrays)
        if ("array", p) not in used
    ]
    paths = list(sample_paths()) if rows or arrays else []
    return [
        *_advise(rows, "path", paths, below=""),
        *_advise(arrays, "array", paths, below="/*"),
        *(
            f"no element has the member {key!r}, by which the rules key an array"
            for key in _distinct(n.key for one in layers for n in one.arrays if n.key is not None)
            if ("key sought", key) in used and ("key found", key) not in used
        ),
        *(
            f"overrides[{index}] of the rules applied to no document"
            for index in range(len(rules.overrides))
            if ("override", index) not in used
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
