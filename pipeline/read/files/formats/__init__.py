"""The input formats. To add one, write its `Format` and list it here."""

from pipeline.read.files.formats.csv import Csv
from pipeline.read.files.formats.json import Json, JsonLines
from pipeline.read.files.formats.parquet import Parquet
from pipeline.read.files.formats.yaml import Yaml
from pipeline.read.files.units import Format

FORMATS: dict[str, Format] = {
    format_.name: format_ for format_ in (JsonLines(), Json(), Parquet(), Yaml(), Csv())
}
FORMAT_FLAG = f"--format {'|'.join(FORMATS)}"

DEFAULT_FORMAT = FORMATS["jsonl"]
"""The format of a file that is meant as input, but whose name gives no format."""
