"""The conversion's driver. It plans the steps, checks that they can succeed, and runs the unfinished ones."""

import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi import checkpoint, kernels, text
from mlx_kimi.checkpoint import WORK, files, hub, quantized_trunk, waste
from mlx_kimi.convert import calibration, expert_steps, manifests, reclaim, trunk_steps
from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.companions import companion_files
from mlx_kimi.convert.disk_space import space_needed
from mlx_kimi.convert.expert_steps import ExpertStep
from mlx_kimi.convert.journal import Journal
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.source import Source
from mlx_kimi.convert.steps import Step, StepContext
from mlx_kimi.convert.vq_encoder import EFFORTS
from mlx_kimi.errors import CheckpointError, DownloadError, InputError, WriteError
from mlx_kimi.kernels.cases import conversion_cases
from mlx_kimi.kernels.check import self_check
from mlx_kimi.loading import registry
from mlx_kimi.quants import VQ
from mlx_kimi.text.tokenizer import IdsOnly
from mlx_kimi.utils import durable, macos, memory
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import Progress, format_seconds, format_size

# Prefixes of the names that operating systems create. A folder that holds only these counts as empty.
_SYSTEM_FILES = (".DS_Store", "._", ".fseventsd", ".Spotlight-V100", ".Trashes", "lost+found")


@dataclass(frozen=True)
class RunOptions:
    """The options that change how a conversion runs, but not the bytes that it finally writes."""

    layers: Collection[int] | None = None  # the layers to convert in this run, or None for all
    jobs: int = 2  # the number of experts that are converted in parallel
    reclaim: str = "off"  # "on" deletes source shards once they are converted, and "dry" only lists them
    dry_run: bool = False
    confirm: hub.Confirm = hub.ask_at_terminal  # asks the user before a large download
    log: Callable[[str], None] = lambda message: None
    progress_bar: Callable[[str], AbstractContextManager[Progress]] = lambda label: nullcontext(lambda *counts: None)


@awake()
@macos.explaining_gpu_errors()
def convert(model: str, out: Path, settings: Settings, options: RunOptions) -> dict[str, Any]:
    """Convert `model` into the folder `out`, or resume doing so. Returns the report that `--json` prints."""
    out = expanded(out).absolute()
    _check_output_folder(checkpoint.local_path(model), out)
    with ExitStack() as stack:
        work = out / WORK
        if not options.dry_run:
            stack.enter_context(durable.working_in(out, "convert there"))
        journal = Journal(out, settings.as_dict())
        settings = replace(settings, trunk_method=journal.trunk_method)
        if options.dry_run and not journal.exists:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stream = options.reclaim == "on" or options.dry_run
        source = Source(model, work, journal.exists, stream, options.confirm)
        conversion = _Conversion(source, journal, settings, options)
        if not options.dry_run:
            if options.reclaim == "on":
                stack.enter_context(durable.locked(source.folder, "reclaim its shards"))
            conversion.preflight()
            conversion.run()
        return conversion.report()


def _check_output_folder(source: Path | None, out: Path) -> None:
    """Refuse an output folder that contains the source, or that holds anything but an earlier run's output."""
    if source and source.resolve().is_relative_to(out.resolve()):
        raise InputError(f"The source {source} is inside the output {out}. Choose an --out beside it.")
    with durable.writing(out):
        if not out.exists() or (out / WORK).is_dir():
            return
        if any(not path.name.startswith(_SYSTEM_FILES) for path in out.iterdir()):
            raise InputError(f"{out} already holds other files. Choose a new or empty folder as --out.")


class _Conversion:
    """One run of a conversion. Constructing it plans all the steps, and finds the ones that this run must do."""

    def __init__(self, source: Source, journal: Journal, settings: Settings, options: RunOptions) -> None:
        self.source = source
        self.journal = journal
        self.settings = settings
        self.options = options
        self.out = journal.out
        self.kernels = kernels.select("auto")
        self.manifest = self.out / (quantized_trunk.MANIFEST if settings.trunk_only else waste.MANIFEST)
        if not source.headers and not settings.trunk_only:
            raise InputError(
                f"{source.folder} is converted already, and quantizing it again would add error. "
                "Convert from the safetensors release, or use --trunk-only."
            )
        blueprint = registry.blueprint(source.checkpoint, self.kernels, mx.float32)
        self._linear_paths = blueprint.linear_paths()
        layers = [] if settings.trunk_only else expert_steps.plan(source, blueprint.banks, settings)
        steps: list[Step] = [*trunk_steps.plan(source, blueprint, settings), *layers]
        self.steps = sorted(steps, key=lambda step: step.shards[-1])  # In shard order, so shards can be deleted early.
        self.shards = sorted({name for step in steps for name in step.shards})
        self.reclaimed: list[str] = []  # the shards that this run deleted, or with `--reclaim dry` would have
        self._verified: set[str] = set()  # the names of the steps whose output this run has read back
        if unknown := sorted(set(options.layers or ()) - blueprint.banks.keys()):
            raise InputError(
                f"Layer {unknown[0]} has no routed experts. Those are in {min(blueprint.banks)}-{max(blueprint.banks)}."
            )
        self.companions = {} if settings.trunk_only else self._companions(blueprint.vocab_size)
        journal.match_source(source.fingerprints(self.shards))
        for step in self._finished_steps():
            if not options.dry_run:
                journal.publish(step.name)
            if not all(piece.exists(self.out) for piece in journal.pieces(step.name)):
                journal.forget(step.name)
        self.pending = self._steps_to_run()
        reclaiming = options.reclaim == "on" and not options.layers
        self.space = space_needed(source, self.shards, self.pending, self.out, reclaiming)

    def preflight(self) -> None:
        """Raise before any step runs if a download is not confirmed, a shard is unusable, or space is short."""
        source = self.source
        needed = sorted({name for step in self.pending for name in step.shards})
        if source.download:
            size = sum(map(source.bytes_to_fetch, needed))
            question = f"Download {format_size(size)} of {source.download.repo}, shard by shard?"
            if size > hub.ASK_ABOVE and not self.journal.exists and not self.options.confirm(question):
                raise DownloadError(f"The download of {format_size(size)} was not confirmed. Pass --yes.")
            if self.settings.calibrate:
                raise InputError("--calibrate runs the whole source, so download it first with `mlx_kimi download`.")
        else:
            for name in needed:
                files.size_of(source.folder / name)  # This raises if the shard is missing.
        free = shutil.disk_usage(self.out).free
        if self.space > free:
            raise WriteError(
                f"The conversion needs {format_size(self.space)}, and {self.out} has {format_size(free)} free. "
                "Free some, choose a larger drive, or see --reclaim."
            )
        if self.options.reclaim != "off" and not source.download:
            with self.options.progress_bar("Checking the source") as progress:
                reclaim.check_source(source, progress)

    def run(self) -> None:
        """Run the pending steps. If no step is left after that, write the files that complete the output."""
        if self.pending:
            with durable.writing(self.manifest):
                self.manifest.unlink(missing_ok=True)  # It exists if part of a finished container is being rewritten.
            vq = self.settings.vq or VQ()
            searches = EFFORTS[self.settings.effort].searches(vq.stages)
            self_check(self.kernels, conversion_cases([*self.source.checkpoint.encodings(), vq], searches))
        if not self.journal.exists:
            self._prepare_first_run()
        elif self.settings.calibrate:
            files.size_of(self.out / calibration.FILE)  # This raises if the first run's scales are missing.
        self.journal.save()
        self._reclaim_shards()
        with self._progress() as (context, time_left):
            for step in self.pending:
                self._run_step(step, context)
                error = self.journal.error(step.name)
                self.options.log(f"{step.name.capitalize()}: {error:.2%} quantization error. {time_left()}".strip())
                self._reclaim_shards()
        if len(self._finished_steps()) == len(self.steps):
            self._finalize()

    def report(self) -> dict[str, Any]:
        options = self.options
        finished = self._finished_steps()
        layers = [step for step in finished if isinstance(step, ExpertStep)]
        shards_key = "reclaimed" if options.reclaim == "on" and not options.dry_run else "reclaimable"
        is_container = not self.settings.trunk_only
        return {
            "format_version": 1,
            "out": str(self.out),
            "finished": self.manifest.exists(),
            "bytes": sum(step.size for step in self.steps),
            "space_needed_bytes": self.space,
            "steps": len(self.steps),
            "steps_done": len(finished),
            "layer_errors": {step.source.layer: self.journal.error(step.name) for step in layers},
            shards_key: self.shards if options.dry_run and options.reclaim != "off" else self.reclaimed,
            "waste_compatible": is_container and manifests.is_waste_compatible(self.source.checkpoint, self.settings),
            "peak_memory_bytes": memory.peak(),
        }

    def _companions(self, vocab_size: int) -> dict[str, bytes]:
        """The container's small files, after checking the source's tokenizer."""
        source = self.source.checkpoint
        tokenizer = text.open_tokenizer(source.origin, source.config, vocab_size)
        if isinstance(tokenizer, IdsOnly):
            if self.options.reclaim != "off":
                raise CheckpointError(f"{tokenizer.reason} Finish the download first. No shard was deleted.")
            warnings.warn(f"{tokenizer.reason} The container will take only token ids.", stacklevel=2)
        return companion_files(source)

    def _finished_steps(self) -> list[Step]:
        return [step for step in self.steps if step.name in self.journal]

    def _steps_to_run(self) -> Sequence[Step]:
        """The unfinished steps. If `--layers` leaves some layers out, the trunk also waits for a later run."""
        unfinished = [step for step in self.steps if step.name not in self.journal]
        if not self.options.layers:
            return unfinished
        layers = [step for step in unfinished if isinstance(step, ExpertStep)]
        chosen = [step for step in layers if step.source.layer in self.options.layers]
        return chosen if len(chosen) < len(layers) else unfinished

    def _prepare_first_run(self) -> None:
        """Save what later runs need once shards are gone: the shards' headers, and any calibration scales."""
        scales = None
        if self.settings.calibrate:
            scales = Calibration.measure(self.source.checkpoint.origin, self.settings, self._linear_paths)
        self.source.save_headers()
        with durable.writing(self.out):
            (self.out / calibration.FILE).unlink(missing_ok=True)
        if scales:
            scales.write(self.out)

    def _run_step(self, step: Step, context: StepContext) -> None:
        if self.source.download:
            self.source.download.fetch(step.shards)
            self.journal.match_source(self.source.fingerprints(step.shards))
        try:
            self.journal.record(step.name, *step.run(context))
        except CheckpointError:
            # Forget the shards' fingerprints, so that a damaged one can be replaced, unless a finished step used it.
            used = {name for finished in self._finished_steps() for name in finished.shards}
            for name in set(step.shards) - used:
                self.journal.fingerprints.pop(name, None)
            self.journal.save()
            raise
        memory.trim()

    def _finalize(self) -> None:
        """Write the small files and then the manifest, which makes the output loadable."""
        for name, data in self.companions.items():
            durable.write(self.out / name, data)
        build_manifest = manifests.trunk_only if self.settings.trunk_only else manifests.container
        manifest = build_manifest(self.source.checkpoint, self.settings, self.steps, self.journal)
        durable.write(self.manifest, durable.as_json(manifest))
        if self.settings.trunk_only:
            quantized_trunk.remember(self.out)
        if self.source.download and any(map(self.source.has, self.shards)):
            folder = self.source.folder
            self.options.log(f"Source shards remain in {folder}. Run this with --reclaim on to delete them.")

    def _reclaim_shards(self) -> None:
        """With `--reclaim`, delete or list each shard whose steps are all finished and read back correctly."""
        if self.options.reclaim == "off":
            return
        for name in self.shards:
            if name in self.reclaimed or not os.path.lexists(self.source.folder / name):
                continue
            steps = [step for step in self.steps if name in step.shards]
            if any(step.name not in self.journal for step in steps):
                continue
            for step in steps:
                self._read_back(step, name)
            if self.options.reclaim == "on":
                reclaim.delete_shard(self.source.folder, name)
            self.reclaimed.append(name)
            self.options.log(f"{'Deleted' if self.options.reclaim == 'on' else 'Would delete'} {name}.")

    def _read_back(self, step: Step, shard: str) -> None:
        """Check a step's output on the drive before `shard` is deleted. If it is damaged, undo the step and raise."""
        if step.name in self._verified:
            return
        damaged = [piece for piece in self.journal.pieces(step.name) if not piece.is_intact(self.out)]
        if damaged:
            self.journal.forget(step.name)
            with durable.writing(self.manifest):
                self.manifest.unlink(missing_ok=True)
            self.journal.save()
            raise WriteError(
                f"{self.out / damaged[0].file} does not read back as it was written, so {shard} was kept. "
                "Check the drive. The same command writes it again."
            )
        self._verified.add(step.name)

    @contextmanager
    def _progress(self) -> Iterator[tuple[StepContext, Callable[[], str]]]:
        """Show the progress bar. Yields the steps' context, and a function that describes the time left."""
        total = sum(step.weight_count for step in self.pending)
        done = 0
        start = time.monotonic()

        def advance(weight_count: int) -> None:
            nonlocal done
            done += weight_count
            progress(done, total)

        def time_left() -> str:
            if not 0 < done < total:
                return ""
            return f"About {format_seconds((time.monotonic() - start) * (total - done) / done)} left."

        with self.options.progress_bar("Converting") as progress:
            yield StepContext(self.out, self.kernels, self.options.jobs, Calibration.read(self.out), advance), time_left
