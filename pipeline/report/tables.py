"""The report's tables: the one list that the writer and every reader go by.

A table or a column may be added here, and none may be renamed or dropped. Readers give NULL for a
column that an older date lacks, and no rows for a table that it lacks.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Literal, NamedTuple, get_args

SIDES = ("target", "observed")


class Status(IntEnum):
    IN_TOLERANCE = 0
    OUT_OF_TOLERANCE = 1
    MISSING_IN_OBSERVED = 2
    UNEXPECTED_IN_OBSERVED = 3
    TYPE_MISMATCH = 4


Severity = Literal["minor", "major", "critical"]

MASK = "***"
"""What stands in the report for a secret."""

SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""From the mildest to the worst."""
STATUS_NAMES = tuple(member.name.lower() for member in Status)


class ColumnType(Enum):
    """A column's type. Each value is a description, and the type in DuckDB."""

    TEXT = "any text", "VARCHAR"
    CATEGORY = "text with few distinct values, kept in a dictionary", "VARCHAR"
    VALUE = "text that often repeats, and goes from Polars to the file without a copy", "VARCHAR"
    FLAG = "true or false", "BOOLEAN"
    COUNT = "a whole number", "BIGINT"
    DOUBLE = "a measure", "DOUBLE"
    DAY = "a date", "DATE"
    TEXTS = "a list of texts", "VARCHAR[]"
    LABELS = "names with their values", "MAP(VARCHAR, VARCHAR)"

    @property
    def sql(self) -> str:
        return self.value[1]


class Column(NamedTuple):
    name: str
    type: ColumnType
    nullable: bool = True


@dataclass(frozen=True)
class Table:
    name: str
    meaning: str
    columns: tuple[Column, ...]
    summed_by: str | None = None
    """If set, the shards' rows are grouped by this column and summed."""

    @property
    def sql_types(self) -> dict[str, str]:
        return {column.name: column.type.sql for column in self.columns}


def columns_of(type_: ColumnType, *names: str, nullable: bool = True) -> list[Column]:
    return [Column(name, type_, nullable) for name in names]


LEAVES = Table(
    "leaves",
    "One row is a date and a path of a document, with both values and the verdict.",
    (
        *columns_of(ColumnType.CATEGORY, "doc_id", "path", "status", nullable=False),
        Column("deviates", ColumnType.FLAG, nullable=False),
        *columns_of(ColumnType.CATEGORY, "target_type", "observed_type"),
        *columns_of(ColumnType.VALUE, "target_value", "observed_value"),
        *columns_of(ColumnType.DOUBLE, "delta", "allowed"),
        *columns_of(
            ColumnType.CATEGORY, "unit", "rule", "expected", "severity", "waiver", "waiver_place"
        ),
        Column("target_source", ColumnType.CATEGORY),
    ),
)
DOCUMENTS = Table(
    "documents",
    "One row is a date and a pair, with its counts and labels.",
    (
        Column("doc_id", ColumnType.TEXT),
        Column("conforms", ColumnType.FLAG),
        *columns_of(ColumnType.COUNT, *STATUS_NAMES),
        Column("own_rules", ColumnType.FLAG),
        Column("labels", ColumnType.LABELS),
        Column("deviations", ColumnType.COUNT),
        *columns_of(ColumnType.TEXT, "presence", "severity"),
        Column("waived", ColumnType.COUNT),
    ),
)
PATHS = Table(
    "paths",
    "One row is a date and a path, with its counts over the whole run.",
    (
        Column("path", ColumnType.TEXT),
        *columns_of(ColumnType.COUNT, *STATUS_NAMES, "deviations", "drift"),
    ),
    summed_by="path",
)
REJECTS = Table(
    "rejects",
    "One row is a date and a bad record: where it is, and why.",
    (
        Column("source", ColumnType.TEXT),
        Column("record", ColumnType.COUNT),
        *columns_of(ColumnType.TEXT, "doc_id", "reason", "message"),
        Column("labels", ColumnType.LABELS),
    ),
)
PEER_PATHS = Table(
    "peer_paths",
    "One row is a date, a group of peers and a path, with their target there.",
    (
        Column("labels", ColumnType.LABELS),
        *columns_of(ColumnType.TEXT, "path", "agreed", "target_value"),
        *columns_of(ColumnType.COUNT, "devices", "agreeing", "distinct_values"),
        Column("target_type", ColumnType.TEXT),
        *columns_of(ColumnType.DAY, "held_since", "last_agreed"),
        *columns_of(ColumnType.TEXT, "change", "waiver"),
    ),
)
EXPECTATIONS_MET = Table(
    "expectations_met",
    "One row is a date and a value that met its expectation, and that --only-deviations left out.",
    (*columns_of(ColumnType.CATEGORY, "doc_id", "path", nullable=False),),
)

TABLES = (LEAVES, DOCUMENTS, PATHS, REJECTS, PEER_PATHS, EXPECTATIONS_MET)
