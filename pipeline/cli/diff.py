"""The command that compares one pair."""

from typing import Annotated, Any

import typer

from pipeline.base.errors import UsageError
from pipeline.base.json_text import to_json
from pipeline.base.report_format import today
from pipeline.base.storage import Location
from pipeline.cli.arguments import AsJson, Labels, RulesFiles, option, parse_date, parse_labels
from pipeline.cli.formats import print_table
from pipeline.cli.terminal import Exit, warn_of_all
from pipeline.read.layout import Layout

_POLICY_COLUMNS = {"expected": None, "severity": "major", "waiver": None}
"""`diff` shows each of these only if some row has another value than the usual one."""


def diff(
    files: Annotated[
        list[str], typer.Argument(metavar="REQUEST | TARGET OBSERVED", help="JSON or YAML files.")
    ],
    rules: RulesFiles = None,
    label: Labels = None,
    run_date: Annotated[
        str | None, option("YYYY-MM-DD", "For waivers and offsets. Today in UTC if not given.")
    ] = None,
    yaml: Annotated[str | None, option("1.1|1.2", "The version of YAML in which they are.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare one pair. Exits with 3 unless it was judged and conforms.

    \b
    Examples:
      twindiff diff request.json
      twindiff diff desired.json reported.json --rules rules.yaml
    """
    if len(files) > 2:
        raise UsageError("diff takes one request, or a target and an observed document")
    from pipeline.job.diff import diff as compare_files

    day = today() if run_date is None else parse_date(run_date)
    layout = Layout(labels=parse_labels(label, "POINTER"), yaml=yaml)
    found = compare_files(list(map(Location.of, files)), rules, layout, day)
    warn_of_all(found.warnings)
    if as_json:
        why = {"not_judged": found.not_judged} if found.not_judged else {}
        answer = {"conforms": found.conforms, **why, "counts": found.counts, "leaves": found.leaves}
        print(to_json(answer))
    else:
        columns = ["path", "status", "target", "observed", "delta", "allowed", "unit"]
        more = [
            name
            for name, usual in _POLICY_COLUMNS.items()
            if any(leaf[name] not in (None, usual) for leaf in found.leaves)
        ]
        print_table(
            columns + more, (_row(leaf) + [leaf[name] for name in more] for leaf in found.leaves)
        )
        counts = ", ".join(f"{count} {status}" for status, count in found.counts.items() if count)
        verdict = f"{'Conforms' if found.conforms else 'Does not conform'}: {counts or 'no leaves'}"
        print(f"\nNot judged: {found.not_judged}" if found.not_judged else f"\n{verdict}")
    raise typer.Exit(Exit.DONE if found.conforms else Exit.DOES_NOT_CONFORM)


def _row(leaf: dict[str, Any]) -> list[object]:
    def side(name: str) -> object:
        type_, value = leaf[f"{name}_type"], leaf[f"{name}_value"]
        if type_ == "string":
            return f'"{value}"'
        return f"({type_})" if type_ and value is None else value

    figures = (
        None if leaf[name] is None else float(f"{leaf[name]:.12g}") for name in ("delta", "allowed")
    )
    return [leaf["path"], leaf["status"], side("target"), side("observed"), *figures, leaf["unit"]]
