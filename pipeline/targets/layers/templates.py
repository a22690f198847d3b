"""A layer's template, and the files that fit it.

The files are listed, and a device then picks one by its name. So a label such as `../keys` or `*`
finds nothing, and never reaches the file system.

>>> template = Template.of("intent/{site}/role-{role}.yaml", date(2026, 3, 1))
>>> template.folder.shown, template.names
('intent/', ('site', 'role'))
>>> template.name_for({"site": "Oslo", "role": "web"})
'Oslo/role-web.yaml'
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import NamedTuple, Self
from unicodedata import normalize

from pipeline.base.errors import TransientError, UsageError
from pipeline.base.listings import FileInfo
from pipeline.base.storage import Location, printable, redact
from pipeline.base.times import with_dates
from pipeline.base.vocabulary import MASK

ID = "id"
EXTENSIONS = ("json", "yaml", "yml", "toml")
MOST_FILES = 200_000
"""Each is listed in the manifest, which every reader of the report opens."""

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}/]+\})")
_EXTENSION = re.compile(rf"\.(?i:{'|'.join(EXTENSIONS)})$")


@dataclass(frozen=True)
class Template:
    shown: str
    folder: Location
    """The part before the first label. With no label or id, it is the file itself."""
    texts: tuple[str, ...]
    """What stands before, between and after the `names`, from the folder on."""
    names: tuple[str, ...]

    @classmethod
    def of(cls, given: str, run_date: date) -> Self:
        texts, names = [""], []
        for number, piece in enumerate(_BRACES.split(given)):
            if number % 2 and piece in ("{{", "}}"):
                texts[-1] += piece[0]
            elif number % 2 and with_dates(piece, run_date) == piece:
                names.append(piece[1:-1].strip())
                texts.append("")
            else:
                texts[-1] += with_dates(piece, run_date)
        if not names:
            return cls(redact(given), Location.of(texts[0]), ("",), ())
        folder, slash, texts[0] = texts[0].rpartition("/")
        texts = [re.sub("/+(\\./+)*", "/", text) for text in texts]
        return cls(redact(given), Location.of(folder + slash or "."), tuple(texts), tuple(names))

    @property
    def labels(self) -> list[str]:
        return [name for name in dict.fromkeys(self.names) if name != ID]

    def name_for(self, values: Mapping[str, str]) -> str:
        """Takes a value for each of its names. macOS decomposes accents, so both sides are NFC."""
        return normalize("NFC", self._format.format(*map(values.__getitem__, self.names)))

    def values_in(self, name: str) -> dict[str, str] | None:
        """Returns values that would give this name, but for its extension, if any would."""
        found = self._pattern.fullmatch(name)
        return dict(zip(self.names, found.groups(), strict=True)) if found else None

    def may_hold_files(self, folders: Sequence[str]) -> bool:
        """Takes the names on the way to a folder. An id, unlike a label, may span folders."""
        for folder, segment in zip(folders, self._segments, strict=False):
            if segment is None:
                return True
            if not segment.fullmatch(folder):
                return False
        return len(folders) < len(self._segments)

    def path_of(self, name: str) -> str:
        return printable(name) if self.folder.shown == "." else (self.folder / name).shown

    @cached_property
    def _format(self) -> str:
        return "{}".join(text.replace("{", "{{").replace("}", "}}") for text in self.texts)

    @cached_property
    def _regex(self) -> str:
        *texts, last = (normalize("NFC", text) for text in self.texts)
        stem, ends = _EXTENSION.subn("", last)
        steps = (
            re.escape(text) + ("(.+)" if name == ID else r"([^\x2f]+)")
            for text, name in zip(texts, self.names, strict=True)
        )
        return "".join(steps) + re.escape(stem) + (_EXTENSION.pattern if ends else "")

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(self._regex, re.DOTALL)

    @cached_property
    def _segments(self) -> list[re.Pattern[str] | None]:
        return [None if "(.+)" in part else re.compile(part) for part in self._regex.split("/")]


class LayerFile(NamedTuple):
    location: Location
    name: str
    """What `Template.name_for` gives for its devices."""
    shown: str
    """Its path, less the value of any label that is secret."""
    info: FileInfo


class Listing(NamedTuple):
    template: Template
    files: list[LayerFile]
    near_misses: list[str]
    """The files that would fit but for their extension, as `web.yml` does `{role}.yaml`."""


def list_layer(
    template: Template, is_secret: Callable[[str], bool], is_left_out: Callable[[str], bool]
) -> Listing:
    """`is_left_out` takes the real path of a file or a folder."""
    try:
        if not template.names:
            return Listing(template, [_only_file(template.folder)], [])
        template.folder.require_bucket()
        found = sorted(_below(template, is_left_out)) if template.folder.is_dir() else []
    except OSError as error:
        cause = f"cannot list {error.filename or template.folder}: {error.strerror or error}"
        raise TransientError(redact(cause)) from None
    listing, secret_labels = Listing(template, [], []), set(filter(is_secret, template.labels))
    for on_disk, info in found:
        name = normalize("NFC", on_disk)
        if (values := template.values_in(name)) is None:
            continue
        hidden = dict.fromkeys(values.keys() & secret_labels, MASK)
        shown = template.path_of(template.name_for(values | hidden) if hidden else on_disk)
        if name.endswith(normalize("NFC", template.texts[-1])):
            listing.files.append(LayerFile(template.folder / on_disk, name, shown, info))
        else:
            listing.near_misses.append(shown)
    return listing


@contextmanager
def unchanged(listings: Sequence[Listing]) -> Iterator[None]:
    """Fails if a file changes before the block ends: the layers may be of two checkouts then."""
    try:
        yield
    finally:
        for template, files, _ in listings:
            listing = list_layer(template, is_secret=lambda _: False, is_left_out=lambda _: False)
            now = {file.name: file.info for file in listing.files}
            for file in (file for file in files if now.get(file.name) != file.info):
                raise TransientError(
                    f"the layer {file.shown} was changed or replaced while the layers were read"
                ) from None


def _only_file(file: Location) -> LayerFile:
    if file.is_dir():
        raise UsageError(
            f"the layer {file} is a folder; name its files, as with {file / '{role}.yaml'}"
        )
    if (info := file.entry()) is None:
        file.require_bucket()
        hint = "; a layer takes {LABEL} or {id}, and no glob" if "*" in file.shown else ""
        raise TransientError(f"the layer {file} is not there{hint}")
    return LayerFile(file, "", file.shown, info)


def _below(
    template: Template, is_left_out: Callable[[str], bool]
) -> Iterator[tuple[str, FileInfo]]:
    """Yields files by their names from the template's folder. Two sites may link to one folder."""
    listed: dict[str, dict[str, FileInfo]] = {}
    goes_deeper = ID in template.names or "/" in "".join(template.texts)

    def walk(folder: Location, way: list[str], above: list[str]) -> Iterator[tuple[str, FileInfo]]:
        if folder.path not in listed:
            listed.update(folder.listing(at_any_depth=goes_deeper))
        for name, info in listed.pop(folder.path).items():
            real_path = (folder / name).real_path() if info.is_link else f"{above[-1]}/{name}"
            is_a_tools = name.startswith(".") and f"/{name}" not in "/" + "".join(template.texts)
            if is_a_tools or is_left_out(real_path) or real_path in above:
                continue
            steps = [*way, name]
            leads_on = template.may_hold_files([normalize("NFC", step) for step in steps])
            if info.is_folder:
                yield from walk(folder / name, steps, [*above, real_path]) if leads_on else ()
            elif info.version is None and leads_on:
                raise TransientError(f"the layer {folder / name} is a link to nothing")
            else:
                yield "/".join(steps), info

    return walk(template.folder, [], [template.folder.real_path()])
