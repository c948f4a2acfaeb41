"""`convert`: plans the steps, refuses what would fail, and runs those that the journal does not have yet."""

import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi import checkpoint, kernels, text
from mlx_kimi.checkpoint import WORK, files, hub, quantized_trunk, waste
from mlx_kimi.convert import calibration, expert_steps, manifests, reclaim, trunk_steps
from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.companions import companions
from mlx_kimi.convert.expert_steps import ExpertStep
from mlx_kimi.convert.journal import Journal
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.source import Source
from mlx_kimi.convert.steps import Step, Workshop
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

_CLUTTER = (".DS_Store", "._", ".fseventsd", ".Spotlight-V100", ".Trashes", "lost+found")


@dataclass(frozen=True)
class Run:
    """The options that change how a conversion goes, but none of its bytes."""

    layers: Collection[int] | None = None
    jobs: int = 2
    reclaim: str = "off"
    dry_run: bool = False
    confirm: hub.Confirm = hub.ask_at_terminal
    say: Callable[[str], None] = lambda message: None
    bar: Callable[[str], AbstractContextManager[Progress]] = lambda label: nullcontext(lambda done, total: None)


@awake()
@macos.explaining_gpu_errors()
def convert(model: str, out: Path, settings: Settings, run: Run) -> dict[str, Any]:
    out = expanded(out).absolute()
    _refuse_folder(checkpoint.local_path(model), out)
    with ExitStack() as stack:
        work = out / WORK
        if not run.dry_run:
            stack.enter_context(durable.working_in(out, "convert there"))
        journal = Journal(out, settings.as_dict())
        if run.dry_run and not journal.exists:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = Source(model, work, journal.exists, run.reclaim == "on" or run.dry_run, run.confirm)
        conversion = _Conversion(source, journal, settings, run)
        if not run.dry_run:
            if run.reclaim == "on":
                stack.enter_context(durable.locked(source.folder, "reclaim its shards"))
            conversion.refuse_what_would_fail()
            conversion.finish()
        return conversion.report()


def _refuse_folder(source: Path | None, out: Path) -> None:
    if source and source.resolve().is_relative_to(out.resolve()):
        raise InputError(f"The source {source} is inside the output {out}. Choose an --out beside it.")
    with durable.writing(out):
        if out.exists() and not (out / WORK).is_dir() and any(not p.name.startswith(_CLUTTER) for p in out.iterdir()):
            raise InputError(f"{out} already holds other files. Choose a new or empty folder as --out.")


class _Conversion:
    def __init__(self, source: Source, journal: Journal, settings: Settings, run: Run) -> None:
        self.source, self.journal, self.settings, self.run, self.out = source, journal, settings, run, journal.out
        self.kernels, self.manifest = (
            kernels.select("auto"),
            self.out / (quantized_trunk if settings.trunk_only else waste).MANIFEST,
        )
        if not source.headers and not settings.trunk_only:
            raise InputError(
                f"{source.folder} is converted already, and quantizing it again would add error. "
                "Convert from the safetensors release, or use --trunk-only."
            )
        blueprint = registry.blueprint(source.checkpoint, self.kernels, mx.float32)
        layers = [] if settings.trunk_only else expert_steps.plan(source, blueprint.banks, settings)
        steps: list[Step] = [*trunk_steps.plan(source, blueprint, settings), *layers]
        self.steps = sorted(steps, key=lambda step: step.shards[-1])
        self.shards = sorted({name for step in steps for name in step.shards})
        self.released: list[str] = []
        self._read_back: set[str] = set()
        if unknown := sorted(set(run.layers or ()) - blueprint.banks.keys()):
            raise InputError(
                f"Layer {unknown[0]} has no routed experts. Those are in {min(blueprint.banks)}-{max(blueprint.banks)}."
            )
        self.companions = {} if settings.trunk_only else self._companions(blueprint.vocab_size)
        journal.match_source(source.fingerprints(self.shards))
        for step in self._done():
            if not run.dry_run:
                journal.publish(step.name)
            if not all(piece.is_there(self.out) for piece in journal.pieces(step.name)):
                journal.forget(step.name)
        self.todo = [step for step in self.steps if step.name not in journal]
        left_out = [
            s for s in self.todo if isinstance(s, ExpertStep) and run.layers and s.source.layer not in run.layers
        ]
        if left_out:  # the trunk waits for the run that finishes the container
            self.todo = [
                step for step in self.todo if isinstance(step, ExpertStep) and not any(step is s for s in left_out)
            ]
        self.space = self._space()

    def refuse_what_would_fail(self) -> None:
        source, needed = self.source, sorted({name for step in self.todo for name in step.shards})
        if source.download:
            size = sum(map(source.to_fetch, needed))
            question = f"Download {format_size(size)} of {source.download.repo}, shard by shard?"
            if size > hub.ASK_ABOVE and not self.journal.exists and not self.run.confirm(question):
                raise DownloadError(f"The download of {format_size(size)} was not confirmed. Pass --yes.")
            if self.settings.calibrate:
                raise InputError("--calibrate runs the whole source, so download it first with `mlx_kimi download`.")
        else:
            for name in needed:
                files.size_of(source.folder / name)
        if self.space > (free := shutil.disk_usage(self.out).free):
            raise WriteError(
                f"The conversion needs {format_size(self.space)}, and {self.out} has {format_size(free)} free. "
                "Free some, choose a larger drive, or see --reclaim."
            )
        if self.run.reclaim != "off" and not source.download:
            with self.run.bar("Checking the source") as progress:
                reclaim.require_sound(source, progress)

    def finish(self) -> None:
        if self.todo:
            with durable.writing(self.manifest):
                self.manifest.unlink(missing_ok=True)  # a part of a finished container is being made again
            encodings, searches = [*self.source.checkpoint.encodings(), VQ()], EFFORTS[self.settings.effort].searches
            self_check(self.kernels, conversion_cases(encodings, searches))
        if not self.journal.exists:
            scales = (
                Calibration.measure(self.source.folder, self.settings.calibrate) if self.settings.calibrate else None
            )
            self.source.save_headers()
            with durable.writing(self.out):
                (self.out / calibration.FILE).unlink(missing_ok=True)
            if scales:
                scales.write(self.out)
        elif self.settings.calibrate:
            files.size_of(self.out / calibration.FILE)
        self.journal.save()
        self._release()
        with self._progress() as (shop, time_left):
            for step in self.todo:
                self._run(step, shop)
                self.run.say(
                    f"{step.name.capitalize()}: {self.journal.error(step.name):.2%} error. {time_left()}".strip()
                )
                self._release()
        if len(self._done()) == len(self.steps):
            for name, data in self.companions.items():
                durable.write(self.out / name, data)
            describe = manifests.trunk_only if self.settings.trunk_only else manifests.container
            durable.write(
                self.manifest,
                durable.as_json(describe(self.source.checkpoint, self.settings, self.steps, self.journal)),
            )
            if self.settings.trunk_only:
                quantized_trunk.remember(self.out)
            if self.source.download and any(map(self.source.has, self.shards)):
                self.run.say(
                    f"Source shards remain in {self.source.folder}. Run this with --reclaim on to delete them."
                )

    def report(self) -> dict[str, Any]:
        done = self._done()
        would = self.shards if self.run.dry_run and self.run.reclaim != "off" else self.released
        return {
            "format_version": 1,
            "out": str(self.out),
            "finished": self.manifest.exists(),
            "bytes": sum(step.size for step in self.steps),
            "space_needed_bytes": self.space,
            "steps": len(self.steps),
            "steps_done": len(done),
            "layer_errors": {s.source.layer: self.journal.error(s.name) for s in done if isinstance(s, ExpertStep)},
            "reclaimed" if self.run.reclaim == "on" and not self.run.dry_run else "reclaimable": would,
            "waste_compatible": not self.settings.trunk_only
            and manifests.waste_reads(self.source.checkpoint, self.settings),
            "peak_memory_bytes": memory.peak(),
        }

    def _companions(self, vocab_size: int) -> dict[str, bytes]:
        source = self.source.checkpoint
        if isinstance(tokenizer := text.open_tokenizer(source.origin, source.config, vocab_size), IdsOnly):
            if self.run.reclaim != "off":
                raise CheckpointError(f"{tokenizer.absent} Finish the download first. No shard was deleted.")
            warnings.warn(f"{tokenizer.absent} The container will take only token ids.", stacklevel=2)
        return companions(source)

    def _done(self) -> list[Step]:
        return [step for step in self.steps if step.name in self.journal]

    def _run(self, step: Step, shop: Workshop) -> None:
        if self.source.download:
            self.source.download.fetch(step.shards)
            self.journal.match_source(self.source.fingerprints(step.shards))
        try:
            self.journal.record(step.name, *step.run(shop))
        except CheckpointError:  # so that a damaged shard can be replaced, unless something was made from it
            for name in set(step.shards).difference(*(done.shards for done in self._done())):
                self.journal.source.pop(name, None)
            self.journal.save()
            raise
        memory.trim()

    def _release(self) -> None:
        for name in self.shards if self.run.reclaim != "off" else ():
            made = [step for step in self.steps if name in step.shards]
            if (
                name in self.released
                or not os.path.lexists(self.source.folder / name)
                or any(s.name not in self.journal for s in made)
            ):
                continue
            for step in (step for step in made if step.name not in self._read_back):
                if bad := [piece for piece in self.journal.pieces(step.name) if not piece.is_intact(self.out)]:
                    self.journal.forget(step.name)
                    with durable.writing(self.manifest):
                        self.manifest.unlink(missing_ok=True)
                    self.journal.save()
                    raise WriteError(
                        f"{self.out / bad[0].file} does not read back as it was written, so {name} was kept. "
                        "Check the drive. The same command writes it again."
                    )
                self._read_back.add(step.name)
            if self.run.reclaim == "on":
                reclaim.release(self.source.folder, name)
            self.released.append(name)
            self.run.say(f"{'Deleted' if self.run.reclaim == 'on' else 'Would delete'} {name}.")

    def _space(self) -> int:
        """The most that the output's drive must hold beyond what it holds now."""
        source, here = self.source, next(folder for folder in (self.out, *self.out.parents) if folder.exists())
        last = {name: step for step in self.todo for name in step.shards}
        freeing = self.run.reclaim == "on" and not self.run.layers
        freeing &= bool(source.download) or source.folder.stat().st_dev == here.stat().st_dev

        def freed(name: str) -> int:
            return source.headers[name][1] if freeing and reclaim.frees_space(source.folder / name) else 0

        used = -sum(draft.stat().st_size for draft in self.out.glob("experts-*.part"))
        used -= sum(freed(name) for name in self.shards if name not in last and source.has(name))
        peak, seen = 0, set[str]()
        for step in self.todo:
            used += step.size + sum(source.to_fetch(name) for name in set(step.shards) - seen)
            peak, seen = max(peak, used), seen | set(step.shards)
            used -= sum(freed(name) for name in step.shards if last[name] is step)
        return peak

    @contextmanager
    def _progress(self) -> Iterator[tuple[Workshop, Callable[[], str]]]:
        total, done, began = sum(step.weights for step in self.todo), 0, time.monotonic()

        def advance(weights: int) -> None:
            nonlocal done
            done += weights
            progress(done, total)

        def time_left() -> str:
            return (
                f"About {format_seconds((time.monotonic() - began) * (total - done) / done)} left."
                if 0 < done < total
                else ""
            )

        with self.run.bar("Converting") as progress:
            yield Workshop(self.out, self.kernels, self.run.jobs, Calibration.read(self.out), advance), time_left
