"""Which cells of a CSV file's first row a message may quote.

A file with no header has values there, and so perhaps secrets. A row that names the column of the
ids is a header. Of any other row, only what is surely a name is quoted.
"""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache

from pipeline.base.figures import some_of
from pipeline.base.vocabulary import MASK

TARGET_WORDS = "target|desired|expected|golden|intended|wanted|spec"
OBSERVED_WORDS = "observed|reported|actual|measured|current"

_USUAL = re.compile(
    f"({TARGET_WORDS}|{OBSERVED_WORDS}|config|state|properties|shadow|json"
    "|doc|device|thing|asset|host|serial|uuid|id|name|number)+"
)
_WORD = re.compile(r"[^\W_]+")
_NEARLY = 0.8


@lru_cache(maxsize=4096)
def masked_unless_a_name(text: str, given: str) -> str:
    """Each word of a name is usual in names, or is nearly a word that the user has `given`.

    >>> [masked_unless_a_name(text, "/site") for text in ("deviceId", "/Sites", "site1", "id.x7")]
    ['deviceId', '/Sites', '***', '***']
    """
    words, known = _WORD.findall(text.lower()), _WORD.findall(given.lower())
    are_names = (
        _USUAL.fullmatch(word)
        or word in known
        or (word.isalpha() and difflib.get_close_matches(word, known, cutoff=_NEARLY))
        for word in words
    )
    return text if words and all(are_names) else MASK


def about_the_masked(names: Iterable[str]) -> str:
    why = " (a CSV file's first row is not quoted unless it names the id column; is it a header?)"
    return why if MASK in names else ""


def some_names(names: Iterable[str]) -> str:
    distinct = dict.fromkeys(names)
    return some_of(distinct) + about_the_masked(distinct)
