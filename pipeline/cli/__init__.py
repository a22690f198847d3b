"""The command line. Each command parses, calls one library function, and prints.

Commands import that function when they run, so that `--help` starts quickly.
"""

import io
import os
import sys
from collections import Counter
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperOption

from pipeline import __version__
from pipeline.cli import reports, rules, run, summaries
from pipeline.cli.stopping import Stopped, stop_on_signals
from pipeline.cli.terminal import Exit, say
from pipeline.support.errors import TwindiffError, UsageError, locate_error
from pipeline.support.storage import redact, translate_s3_errors
from pipeline.support.workers import collect_garbage_seldom


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses an option that is given twice. Typer would silently keep the second value."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, uses in Counter(given).items():
            takes_one = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if uses > 1 and takes_one:
                raise UsageError(f"{option.opts[0]} is given twice, and takes one value")
        return super().parse_args(ctx, args)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(run.init, run.run, run.diff, run.serve),
    *(summaries.summary, summaries.problems, summaries.show, summaries.html),
    *(reports.query, reports.views, reports.check, reports.refresh, reports.prune),
    reports.scrub,
    *(rules.suggest, rules.accept, rules.explain, rules.preset, rules.schema),
):
    app.command(cls=_Command)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"twindiff {__version__}")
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
      twindiff init export.json > job.yaml
      twindiff run --job job.yaml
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
        with stop_on_signals(), translate_s3_errors():
            app(prog_name="twindiff")
    except (Exception, Stopped) as error:
        if os.environ.get("TWINDIFF_DEBUG"):
            raise
        message = str(error)
        if not isinstance(error, TwindiffError | OSError | Stopped):
            message = f"{locate_error(error)}; set TWINDIFF_DEBUG=1 for its message and traceback"
        say(f"error: {redact(message)}")
        sys.exit(Exit.USAGE if isinstance(error, UsageError) else Exit.RETRY)
    sys.exit(Exit.DONE)
