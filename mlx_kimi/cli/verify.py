"""The `mlx_kimi.verify` command, which checks a model's files for damage."""

import json

import click

from mlx_kimi.cli.common import DEMO, Command, json_option, progress_bar, resolve_name


@click.command(cls=Command)
@click.option(
    "--model",
    callback=resolve_name,
    default=DEMO,
    metavar="FOLDER|ID",
    help="The model to check: a folder, a GGUF file, or the Hugging Face id of a model that is downloaded already.",
)
@click.option(
    "--source",
    callback=resolve_name,
    metavar="FOLDER|ID",
    help="The original that --model was converted from. With it, the quantization error is measured too.",
)
@json_option
def verify(model: str, source: str | None, as_json: bool) -> None:
    """Check a model's files for damage.

    This reads the whole model, checks its structure and any checksums, and lists each damaged file, tensor or expert.
    """
    from mlx_kimi.convert.verify import verify

    with progress_bar("Verifying", sizes=True) as progress:
        report = verify(model, source, (lambda problem: None) if as_json else print, progress)
    if as_json:
        print(json.dumps(report))
    else:
        for part, error in report["errors"].items():
            print(f"{part.capitalize()}: {error:.2%} quantization error")
        covered = [part for part, has_checksums in report["checksums"].items() if has_checksums]
        coverage = f"Checksums cover the {' and the '.join(covered)}." if covered else "The model has no checksums."
        verdict = "OK: read" if report["ok"] else "Read"
        print(f"{verdict} {report['tensors']:,} tensors and {report['experts']:,} experts. {coverage}")
    if problems := report["problems"]:
        raise click.ClickException(
            f"Problems found: {len(problems):,}. The first is: {problems[0]} "
            "Copy each bad file again, or delete it and repeat its download or conversion."
        )
