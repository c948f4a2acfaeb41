"""The commands. Each parses its flags, calls the library and prints. Slow imports wait until a command runs."""

import click

from mlx_kimi.cli import (
    bench,
    chat,
    convert,
    doctor,
    download,
    evaluate,
    generate,
    inspect,
    mirror,
    models,
    plan,
    server,
    verify,
)


@click.group(
    commands=[
        generate.generate,
        chat.chat,
        server.server,
        models.models,
        plan.plan,
        inspect.inspect,
        bench.bench,
        doctor.doctor,
        download.download,
        convert.convert,
        mirror.mirror,
        verify.verify,
        evaluate.evaluate,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="mlx-kimi")
def main() -> None:
    """Run Kimi K3 on one Mac, with its experts streamed from the SSD."""
