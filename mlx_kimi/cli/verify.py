"""mlx_kimi.verify"""

import json

import click

from mlx_kimi.cli.common import DEMO, Command, json_option, progress_bar


@click.command(cls=Command)
@click.option("--model", default=DEMO, metavar="FOLDER|ID", help="Any model that is on this machine.")
@click.option("--source", metavar="FOLDER|ID", help="Also measure its error against what it was converted from.")
@json_option
def verify(model: str, source: str | None, as_json: bool) -> None:
    """Read the whole of a model, check its structure and its checksums, and name each bad record."""
    from mlx_kimi.convert.verify import verify

    with progress_bar("Verifying", sizes=True) as progress:
        report = verify(model, source, (lambda problem: None) if as_json else print, progress)
    if as_json:
        print(json.dumps(report))
    else:
        for part, error in report["errors"].items():
            print(f"{part.capitalize()}: {error:.2%} error")
        checked = [part for part, has in report["checksums"].items() if has]
        sums = f"Checksums cover the {' and the '.join(checked)}." if checked else "It has no checksums."
        verdict = "OK: read" if report["ok"] else "Read"
        print(f"{verdict} {report['tensors']:,} tensors and {report['experts']:,} experts. {sums}")
    if problems := report["problems"]:
        raise click.ClickException(
            f"{len(problems):,} bad, starting with: {problems[0]} "
            "Copy each bad file again, or delete it and repeat its download or conversion."
        )
