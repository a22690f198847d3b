"""The command line. Each command parses, calls one library function, and prints.

Commands import that function when they run, so that `--help` starts quickly.
"""

import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from pipeline.base.errors import TwindiffError, UsageError, where_it_arose
from pipeline.base.storage import redact, s3_errors
from pipeline.base.version import VERSION
from pipeline.cli import diff, reports, rules, run, serve, summaries
from pipeline.cli.stopping import Stopped, stopped_by_signals
from pipeline.cli.terminal import Exit, say
from pipeline.workers.process import collect_garbage_seldom

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(run.run, diff.diff, serve.serve),
    *(summaries.summary, summaries.problems, summaries.show, summaries.html),
    *(reports.query, reports.views, reports.check, reports.refresh, reports.prune),
    reports.scrub,
    *(rules.suggest, rules.accept, rules.explain, rules.schema),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"twindiff {VERSION}")
        raise typer.Exit


@app.callback()
def _twindiff(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Finds the devices of a fleet that have drifted from what they should be.

    \b
    Example:
      twindiff run fleet.jsonl --rules rules.yaml --out report
      twindiff summary report

    \b
    Exit codes:
      0 done; 1 failed, and a retry may help; 2 wrong usage, rules or input;
      3 does not conform (diff and check).
    """


def main() -> NoReturn:
    collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with stopped_by_signals(), s3_errors():
            app(prog_name="twindiff")
    except (Exception, Stopped) as error:
        if os.environ.get("TWINDIFF_DEBUG"):
            raise
        message = str(error)
        if not isinstance(error, TwindiffError | OSError | Stopped):
            message = f"{where_it_arose(error)}; set TWINDIFF_DEBUG=1 for its message and traceback"
        say(f"error: {redact(message)}")
        sys.exit(Exit.WRONG if isinstance(error, UsageError) else Exit.RETRY)
    sys.exit(Exit.DONE)
