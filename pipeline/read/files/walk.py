"""Lists the files behind an INPUT or a layer: a file, a folder, a glob or a template.

Python's `glob` silently skips a folder that it may not list, and follows links in circles. This
walk fails on an unlistable folder, and enters each folder once.
"""

import glob
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from functools import cached_property
from posixpath import basename
from typing import NamedTuple, Self
from unicodedata import normalize

from pipeline.support.errors import TransientError
from pipeline.support.storage import FileInfo, Location, escape_file_name, redact
from pipeline.syntax.pointers import ancestors
from pipeline.syntax.values import fill_in_dates

_TOOL_FILES = re.compile(
    r"_(SUCCESS|STARTED|temporary|delta_log|(common_|spark_)?metadata|(started|committed)_.*)"
    r"|\._.*|.*_\$folder\$"
    r"|\.(git|github|hg|svn|dvc|venv|idea|vscode|snapshot|ipynb_checkpoints|hoodie|runs)|__pycache__"
)
"""The names that Spark, Hadoop, macOS and other tools put beside data. They never hold records."""


class FoundFile(NamedTuple):
    location: Location
    name: str
    """The path below the INPUT, or the file's own name."""
    entry: FileInfo
    real_path: str
    """The path with links to folders resolved. A link to a file stays: its name may be an id."""
    is_named: bool = False
    """Whether the user spelled out the end of the name, so the file is read with any extension."""
    is_hidden: bool = False
    """Whether the name starts with `_` or `.`. A hidden folder is listed, but not entered."""


@dataclass(frozen=True)
class _Glob:
    """What is left to match of a pattern. A folder that matches all of it is read whole.

    >>> in_lake = _Glob.of("lake/**/*.json").after("lake")
    >>> in_lake.after("a.json").is_match, in_lake.after("oslo").after("a.txt").is_match
    (True, False)
    """

    remainders: frozenset[tuple[str, ...]]
    """The segments that remain: one tuple for each way in which the path so far can match."""

    @classmethod
    def of(cls, pattern: str) -> "_Glob":
        parts = normalize("NFC", pattern).split("/")
        return cls._of({tuple(part for part in parts if part not in ("", "."))})

    @classmethod
    def _of(cls, remainders: set[tuple[str, ...]]) -> "_Glob":
        # `**` may also stand for no folder at all.
        shorter = {rest[1:] for rest in remainders if rest[:1] == ("**",)} - remainders
        return cls._of(remainders | shorter) if shorter else cls(frozenset(remainders))

    def after(self, name: str) -> "_Glob":
        remainders = {rest for rest in self.remainders if rest[:1] in ((), ("**",))}
        return self._of(remainders | {rest[1:] for rest in self._matching(name)})

    def spells_the_start_of(self, name: str) -> bool:
        return any(rest[0][0] == name[0] for rest in self._matching(name))

    @property
    def is_match(self) -> bool:
        return () in self.remainders

    @property
    def takes_any_depth(self) -> bool:
        return any(rest[:1] in ((), ("**",)) for rest in self.remainders)

    def _matching(self, name: str) -> list[tuple[str, ...]]:
        name = normalize("NFC", name)
        return [
            rest
            for rest in self.remainders
            if rest and rest[0] != "**" and fnmatchcase(name, rest[0])
        ]


def walk(given: str, is_left_out: Callable[[str], bool]) -> list[FoundFile]:
    """Returns an input's files, sorted. `is_left_out` takes the real path of a file or folder."""
    location = Location.of(given)
    with _listing_errors_as_transient(location):
        if location.is_dir():
            return list_matching(location, "", is_left_out)
        # A file that exists is meant, even if its name has brackets.
        if entry := location.entry():
            name = location.shown.rpartition("/")[2]
            parent = location.parent()
            own_name = basename(location.path)
            real_path = f"{parent.real_path()}/{own_name}" if parent else location.real_path()
            return [FoundFile(location, name, entry, real_path, is_named=True)]
        location.require_bucket()
        if not glob.has_magic(given):
            raise TransientError(f"the input {location} is not there")
        return list_matching(*_split_pattern(given, r"[*?\[]"), is_left_out)


def list_matching(
    root: Location, pattern: str, is_left_out: Callable[[str], bool], *, every_name: bool = False
) -> list[FoundFile]:
    """Returns the files under `root` that match a glob, sorted by name.

    By default a linked folder is listed once, so that no record is read twice. Layers are listed
    with `every_name`: two sites may then link to one folder, and a name may start with `_`.
    """
    with _listing_errors_as_transient(root):
        found = _walk_folders(root, pattern, is_left_out, every_name) if root.is_dir() else ()
        return sorted(found, key=lambda one: one.name)


@contextmanager
def _listing_errors_as_transient(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot list {error.filename or location}: {error.strerror or error}"
        raise TransientError(redact(cause)) from None


def _walk_folders(
    root: Location, pattern: str, is_left_out: Callable[[str], bool], every_name: bool
) -> Iterator[FoundFile]:
    spells_the_end = not pattern.endswith(("*", "/"))
    start = FoundFile(root, "", FileInfo(is_folder=True), root.real_path())
    whole = _Glob.of(pattern + "*" if pattern.endswith("/") else pattern)
    queue = deque([(start, whole, frozenset[str]())])
    entered: set[tuple[str, _Glob]] = set()
    listed: dict[str, dict[str, FileInfo]] = {}
    while queue:
        folder, rest, above = queue.popleft()
        if folder.real_path in above if every_name else (folder.real_path, rest) in entered:
            continue
        entered.add((folder.real_path, rest))
        above |= {folder.real_path}
        if folder.location.path not in listed:
            listed |= folder.location.listing(at_any_depth=rest.takes_any_depth)
        for name, entry in sorted(listed.pop(folder.location.path).items(), reverse=True):
            after, child = rest.after(name), _child(folder, name, entry)
            # A link to nothing may stand for a folder on a disk that is not mounted.
            may_be_a_folder = entry.is_folder or entry.version is None
            if not (after.remainders if may_be_a_folder else after.is_match):
                continue
            leads_to = child.location.real_path() if entry.is_link else child.real_path
            if is_left_out(leads_to) or _TOOL_FILES.fullmatch(name):
                continue
            if (
                name.startswith("." if every_name else ("_", "."))
                and "=" not in name
                and not rest.spells_the_start_of(name)
            ):
                yield child._replace(is_hidden=True)
            elif not entry.is_folder:
                yield child._replace(is_named=spells_the_end and not rest.is_match)
            elif entry.is_link:
                # Links go last, so that a folder is found under its own name if it has one.
                queue.append((child, after, above))
            else:
                queue.appendleft((child, after, above))


def _child(folder: FoundFile, name: str, entry: FileInfo) -> FoundFile:
    location = folder.location / name
    is_linked_folder = entry.is_link and entry.is_folder
    real_path = (
        location.real_path() if is_linked_folder else f"{folder.real_path.rstrip('/')}/{name}"
    )
    return FoundFile(location, f"{folder.name}/{name}".lstrip("/"), entry, real_path)


def _split_pattern(given: str, special: str) -> tuple[Location, str]:
    """Splits off a pattern's leading folders. No character of an existing folder is `special`."""
    segments = given.split("/")
    for count, segment in enumerate(segments[:-1]):
        if (
            re.search(special, segment)
            and not Location.of("/".join(segments[: count + 1])).is_dir()
        ):
            break
    else:
        count = len(segments) - 1
    folder = "/".join([*segments[:count], ""]) or "."
    return Location.of(folder), "/".join(segments[count:])


ID_NAME = "id"
YAML_EXTENSIONS = (".yaml", ".yml")

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}/]+\})")
_EXTENSION = re.compile(r"(?i)\.(json|ya?ml|toml)$")
_STARS = {r"\*\*/": "(?:.*/)?", r"\*": "[^/]*"}


@dataclass(frozen=True)
class Template:
    """A path with names in braces, for an input or a layer.

    Files are listed first, and their names are then matched. So a label such as `../keys` or `*`
    finds nothing, and never reaches the file system.

    >>> template = Template.of("intent/{site}/role-{role}.yaml", date(2026, 3, 1))
    >>> template.folder.shown, template.names
    ('intent/', ('site', 'role'))
    >>> template.stem_for({"site": "Oslo", "role": "web"})
    'Oslo/role-web'
    >>> template.values_in("Oslo/role-web"), template.stem_of("Oslo/role-web.yml")
    ({'site': 'Oslo', 'role': 'web'}, 'Oslo/role-web')
    """

    shown: str
    folder: Location
    """The part before the first name."""
    texts: tuple[str, ...]
    """What stands before, between and after the `names`, from the folder up to the extension."""
    names: tuple[str, ...]
    extension: str

    @classmethod
    def of(cls, given: str, run_date: date) -> Self:
        folder, pattern = _split_pattern(fill_in_dates(given, run_date), "[{}*]")
        texts, names = [""], []
        for number, piece in enumerate(_BRACES.split(re.sub(r"/+(\./+)*", "/", pattern))):
            if number % 2 and piece not in ("{{", "}}"):
                names.append(piece[1:-1].strip())
                texts.append("")
            else:
                texts[-1] += piece[0] if number % 2 else piece
        extension = found[0] if (found := _EXTENSION.search(texts[-1])) else ""
        texts[-1] = texts[-1].removesuffix(extension).removesuffix("/")
        return cls(redact(given), folder, tuple(texts), tuple(names), extension)

    @property
    def labels(self) -> list[str]:
        return [name for name in dict.fromkeys(self.names) if name != ID_NAME]

    @property
    def extensions(self) -> list[str]:
        """The extensions that match: either of YAML's two also finds the other."""
        return sorted(
            {
                self.extension,
                *(YAML_EXTENSIONS if self.extension.lower() in YAML_EXTENSIONS else ()),
            }
        )

    def files(self, is_left_out: Callable[[str], bool], *, every_name: bool) -> list[FoundFile]:
        """Returns the files that may match, and those in folders that may. See `list_matching`."""
        texts = (
            (*self.texts[: self.names.index(ID_NAME) + 1], "")
            if ID_NAME in self.names
            else self.texts
        )
        glob = "*".join(re.sub(r"[?\[]", r"[\g<0>]", text) for text in texts)
        if ID_NAME not in self.names:
            glob += {"": "", **dict.fromkeys(YAML_EXTENSIONS, "*")}.get(
                self.extension.lower(), ".*"
            )
        self.folder.require_bucket()
        glob = re.sub(r"(?<=[^/])\*\*+|\*\*+(?!/)", "*", glob)
        return list_matching(self.folder, glob, is_left_out, every_name=every_name)

    def stem_for(self, values: Mapping[str, str]) -> str:
        """Fills in a value for each name. The result is in NFC, as macOS decomposes accents."""
        return normalize("NFC", self._format.format(*map(values.__getitem__, self.names)))

    def stem_of(self, name: str) -> str | None:
        """Returns a file's name without the extension, if the name matches the template."""
        name = normalize("NFC", name)
        stems = (name.removesuffix(end) for end in self.extensions if name.endswith(end))
        return next((stem for stem in stems if self.values_in(stem) is not None), None)

    def folders_of(self, name: str) -> list[str]:
        """Returns the matching folders above a file, the nearest first. An id may span several."""
        folders = (folder[1:] for folder in ancestors(f"/{normalize('NFC', name)}"))
        return [folder for folder in folders if self.values_in(folder) is not None]

    def values_in(self, stem: str) -> dict[str, str] | None:
        found = self._pattern.fullmatch(stem)
        return dict(zip(dict.fromkeys(self.names), found.groups(), strict=True)) if found else None

    def path_of(self, name: str) -> str:
        return (
            escape_file_name(name)
            if self.folder.shown == "."
            else redact((self.folder / name).shown)
        )

    @cached_property
    def _format(self) -> str:
        return "{}".join(text.replace("{", "{{").replace("}", "}}") for text in self.texts)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        literals = [re.escape(normalize("NFC", text)) for text in self.texts]
        texts = [re.sub(r"\\\*\\\*/|\\\*", lambda star: _STARS[star[0]], one) for one in literals]
        for position, name in enumerate(self.names):
            first = self.names.index(name)
            value = f"(?P<n{first}>{'.+' if name == ID_NAME else '[^/]+'})"
            texts[position] += value if first == position else f"(?P=n{first})"
        return re.compile("".join(texts), re.DOTALL)
