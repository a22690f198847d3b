"""twindiff: finds the devices of a fleet that have drifted from what they should be.

The names in `__all__` are the public interface. They load on first use, so that the command's
help starts without Polars, DuckDB or pyarrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pipeline.support.errors import TransientError, TwindiffError, TwindiffWarning, UsageError

if TYPE_CHECKING:
    from pipeline.job.frames import Comparison, compare, compare_pairs, explode_documents
    from pipeline.job.run import run
    from pipeline.job.settings import Job
    from pipeline.job.summary import DryRunSummary, Summary
    from pipeline.query.connection import open_report
    from pipeline.read.layout import Layout

__version__ = "0.11.0"

__all__ = [
    "Comparison",
    "DryRunSummary",
    "Job",
    "Layout",
    "Summary",
    "TransientError",
    "TwindiffError",
    "TwindiffWarning",
    "UsageError",
    "__version__",
    "compare",
    "compare_pairs",
    "explode_documents",
    "open_report",
    "run",
]

_MODULE_BY_NAME = {
    "Comparison": "job.frames",
    "DryRunSummary": "job.summary",
    "Job": "job.settings",
    "Layout": "read.layout",
    "Summary": "job.summary",
    "compare": "job.frames",
    "compare_pairs": "job.frames",
    "explode_documents": "job.frames",
    "open_report": "query.connection",
    "run": "job.run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
