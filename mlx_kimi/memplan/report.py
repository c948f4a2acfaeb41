"""Presents a plan to its user: as a JSON object, as a text report, or as HTML for a notebook."""

import shutil
from dataclasses import asdict
from html import escape
from typing import Any

from mlx_kimi.memplan.advice import advice
from mlx_kimi.memplan.budget import divide_for_helper
from mlx_kimi.memplan.forecast import ANSWER_TOKENS, Forecast, PromptForecast
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import GB, format_seconds, format_size

FORMAT_VERSION = 1
# The attributes of `Sizes` that go into the JSON object under the same names.
_SIZE_KEYS = (
    "fits",
    "budget_bytes",
    "floor_bytes",
    "trunk_bytes",
    "expert_cache_bytes",
    "peak_bytes",
    "disk_bytes",
    "context",
    "pass_rows",
    "block_rows",
    "lines",
)
# What the report says for each value of `Forecast.limited_by`.
_BOTTLENECKS = {
    "the drive": "reading experts from the drive",
    "the trunk": "computing with the trunk's weights",
    "the experts' arithmetic": "computing with the experts' weights",
    "attention": "attending to the context",
    "Python": "the time spent in Python",
    "the network": "the network between the machines",
}


def _free_disk_bytes(sizes: Sizes) -> int | None:
    """Returns the free space on the model's drive, or on the home folder's if the model is not on this machine.

    Returns None for a Mac that is only described.
    """
    model_file = next(iter(sizes.footprint.expert_files), None)
    folder = model_file.parent if model_file else expanded("~")
    return shutil.disk_usage(folder).free if sizes.machine.chip is None and folder.is_dir() else None


def _helper_cache_bytes(sizes: Sizes) -> int:
    """Returns the size of the expert cache on each machine other than the first."""
    return divide_for_helper(
        sizes.footprint, sizes.machine, sizes.options, sizes.block_rows, sizes.pass_rows
    ).expert_cache_bytes


def as_dict(sizes: Sizes, forecast: Forecast) -> dict[str, Any]:
    """Returns the object that `mlx_kimi plan --json` prints."""
    footprint = sizes.footprint
    return {
        "format_version": FORMAT_VERSION,
        **{name: getattr(sizes, name) for name in _SIZE_KEYS},
        "machine": sizes.machine.name,
        "ram_bytes": sizes.machine.ram,
        "experts": footprint.layout.name,
        "cached_experts": sizes.slots,
        "machines": footprint.machines,
        "helper_expert_cache_bytes": _helper_cache_bytes(sizes) if footprint.machines > 1 else None,
        "batch": sizes.batch,
        **asdict(sizes.routing),
        "mirror_bytes_per_second": sizes.machine.mirror_speeds,
        "trunk_bits": sizes.trunk_bits or "stored",
        "converting_disk_bytes": footprint.source_bytes + footprint.disk_bytes,
        "free_disk_bytes": _free_disk_bytes(sizes),
        **asdict(forecast),
        "advice": advice(sizes, forecast),
    }


def _memory_notes(sizes: Sizes) -> dict[str, str]:
    """Returns an explanation of each part of the memory, by the part's name in `Sizes.lines`."""
    footprint, options = sizes.footprint, sizes.options
    bits_per_weight = 8 * sizes.trunk_bytes / footprint.trunk_weights
    expert_bits = 8 * footprint.expert_bytes / (3 * footprint.layout.width * footprint.layout.inner)
    notes = {
        "trunk": f"all weights but the experts; {sizes.trunk_precision}, {bits_per_weight:.1f} bits a weight",
        "KDA state": "what some layers remember of the text, in a fixed size",
        "latent cache": f"what attention remembers of a context (prompt and reply) of {sizes.context:,} tokens",
        "index keys": "with which the model searches a long context",
        "batch": f"state and context for {sizes.batch - 1} more replies at once",
        "grammars": "for enforcing schemas and tool calls",
        "drafts": "for guessing tokens ahead, whose gain in speed is not forecast",
        "requests": "for those that the server is reading, and those that wait",
        "mirrors": "buffers for reading from the other drives",
        "snapshots": f"{sizes.prefix_entries} saved states, so that a chat need not be read again each turn",
        "activations": f"working memory, for {min(sizes.block_rows, sizes.pass_rows):,} prompt tokens at a time",
        "long prompts": "what a long prompt needs beyond the memory that it borrows from the expert cache",
        "vision": f"for images of up to {sizes.image_tokens:,} tokens" if sizes.image_tokens else "",
        "expert cache": f"holds {sizes.slots:,} of {footprint.max_slots:,} experts; {expert_bits:.1f} bits a weight",
        "runtime": "Python, its libraries and the tokenizer",
    }
    if options.kv_bits:
        notes["latent cache"] += f" at {options.kv_bits} bits"
    if options.draft_model_bytes:
        notes["drafts"] += "; includes the draft model"
    if footprint.smaller_slots:
        notes["expert cache"] += f" (smaller in {len(footprint.smaller_slots)} layers)"
    return notes


def _memory_rows(sizes: Sizes) -> list[tuple[str, str, str]]:
    """Returns the rows of the memory table, as (name, size, explanation)."""
    notes = _memory_notes(sizes)
    rows = [(name, size, notes.get(name, "")) for name, size in sizes.lines.items() if size]
    peak_note = f"the total; the smallest budget that would work is {format_size(sizes.floor_bytes)}"
    budget_note = f"the most that the process may use: {sizes.budget_bytes / sizes.machine.ram:.0%} of the memory"
    rows += [("peak", sizes.peak_bytes, peak_note), ("budget", sizes.budget_bytes, budget_note)]
    return [(name, format_size(size), note) for name, size, note in rows]


def _verdict(sizes: Sizes) -> str:
    return f"{'Fits' if sizes.fits else 'Does not fit'} on {sizes.machine.name}.{sizes.machine.holders()}"


def _disk_remark(sizes: Sizes, forecast: Forecast) -> str:
    """Returns sentences on the disk space that the model needs, and on the read speeds that the forecast assumes."""
    footprint = sizes.footprint
    text = f"Needs {format_size(sizes.disk_bytes)} of disk"
    if footprint.source_bytes:
        text += f", and {format_size(footprint.source_bytes + footprint.disk_bytes)} while converting"
    free_bytes = _free_disk_bytes(sizes)
    if free_bytes is not None:
        text += f"; {format_size(free_bytes)} is free"
    text += f". Assumes that the drive reads {forecast.disk_bytes_per_second / GB:.3g} GB/s"
    if sizes.machine.mirror_speeds:
        mirror_speeds = " + ".join(f"{speed / GB:.3g}" for speed in sizes.machine.mirror_speeds)
        text += f", and that full copies of the experts on other drives add {mirror_speeds} GB/s"
    return f"{text}."


def _remarks(sizes: Sizes, forecast: Forecast) -> list[str]:
    """Returns the remarks under the memory table: on the disk, other machines, long prompts and an unsafe budget."""
    remarks = [
        "Experts are the weights that stay on disk. Each token, about three quarters of a word, uses a few of them.",
        _disk_remark(sizes, forecast),
    ]
    if sizes.footprint.machines > 1:
        remarks.append(
            f"These sizes are for the first of {sizes.footprint.machines} such machines. Each of the others holds no "
            f"trunk, and has an expert cache of {format_size(_helper_cache_bytes(sizes))}."
        )
    remarks.append(f"Reads each expert at most once for every {sizes.pass_rows:,} tokens of a prompt.")
    if sizes.routing.is_lossy:
        remarks.append(
            f"With {sizes.routing.as_flags()}, replies are less accurate. `mlx_kimi evaluate` measures that."
        )
    if sizes.options.prompt_tokens and sizes.options.context:
        remarks.append(f"To take that prompt, load the model with a context of {sizes.context:,} tokens.")
    if sizes.budget_bytes > sizes.machine.safe_budget:
        remarks.append(
            f"With a budget above {format_size(sizes.machine.safe_budget)}, the system may page memory out to disk. "
            "The model would then be much slower than forecast."
        )
    return remarks


def _forecast_heading(sizes: Sizes) -> str:
    if sizes.machine.chip:
        return "Forecast from the chip's specifications, since no Mac has run this yet:"
    return "Forecast from a quick measurement of this machine:"


def _wait_for(prompt: PromptForecast) -> str:
    wait = f"{format_seconds(prompt.seconds)} after a prompt of {prompt.tokens:,} tokens"
    return f"{wait}, which reads {format_size(prompt.bytes_read)}"


def _forecast_rows(sizes: Sizes, forecast: Forecast) -> list[tuple[str, str]]:
    """Returns the rows of the forecast's table, as (name, text)."""
    writing = "writing a reply" if sizes.batch == 1 else f"in all, writing {sizes.batch} replies"
    slowest, fastest = forecast.decode_tps_range
    decode = (
        f"{forecast.decode_tps:.3g} tokens/s {writing} (could be {slowest:.2g} to {fastest:.2g}); "
        f"{forecast.decode_tps_at_full_context:.2g} with the context full"
    )
    slowest, fastest = forecast.prefill_tps_range
    prompt = f"a prompt of {forecast.prompt_tokens:,} tokens"
    prefill = f"{forecast.prefill_tps:.3g} tokens/s reading {prompt} (could be {slowest:.3g} to {fastest:.3g})"
    shortest, *longer = map(_wait_for, forecast.prompts)
    return [
        ("hit rate", f"{forecast.hit_rate:.0%} of the experts needed are in the cache ({forecast.hit_rate_source})"),
        ("decode", decode),
        ("prefill", prefill),
        ("load", f"{format_seconds(forecast.load_seconds)} to load the model"),
        ("first token", shortest),
        *(("", wait) for wait in longer),
        ("answer", f"{format_seconds(forecast.answer_seconds)} for {prompt} and a reply of {ANSWER_TOKENS:,}"),
        ("limited by", _BOTTLENECKS[forecast.limited_by]),
    ]


def as_text(sizes: Sizes, forecast: Forecast) -> str:
    """Returns the report that `mlx_kimi plan` prints. It has a forecast only if the model fits."""
    lines = [_verdict(sizes), ""]
    lines += [f"  {name:14}{size:>10}  {note}".rstrip() for name, size, note in _memory_rows(sizes)]
    lines += ["", *_remarks(sizes, forecast)]
    if sizes.fits:
        lines += ["", _forecast_heading(sizes)]
        lines += [f"  {name:14}{text}" for name, text in _forecast_rows(sizes, forecast)]
    lines += ["", advice(sizes, forecast)]
    return "\n".join(lines)


def as_html(sizes: Sizes, forecast: Forecast) -> str:
    """Returns the same report as HTML, for a notebook."""
    html = table(_verdict(sizes), _memory_rows(sizes))
    if sizes.fits:
        html += table(_forecast_heading(sizes), _forecast_rows(sizes, forecast))
    remarks = " ".join([*_remarks(sizes, forecast), advice(sizes, forecast)])
    return f"{html}<p>{escape(remarks)}</p>"
