"""A plan as JSON and as text."""

import shutil
from dataclasses import asdict
from html import escape
from typing import Any

from mlx_kimi.memplan.advice import advice
from mlx_kimi.memplan.budget import divide_for_helper
from mlx_kimi.memplan.forecast import ANSWER, PROMPT, Forecast
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import GB, GiB, format_seconds, format_size

FORMAT_VERSION = 1
_SIZES = "fits budget_bytes floor_bytes trunk_bytes expert_cache_bytes peak_bytes disk_bytes context pass_rows lines"


def _free_disk(sizes: Sizes) -> int | None:
    """On the model's drive, or on the home folder's if the model is not here."""
    folder = next(iter(sizes.footprint.expert_files), expanded("~") / "model").parent
    return shutil.disk_usage(folder).free if sizes.machine.chip is None and folder.is_dir() else None


def _helper(sizes: Sizes) -> Sizes:
    return divide_for_helper(sizes.footprint, sizes.machine, sizes.options, sizes.pass_rows)


def as_dict(sizes: Sizes, forecast: Forecast) -> dict[str, Any]:
    footprint = sizes.footprint
    return {
        "format_version": FORMAT_VERSION,
        **{name: getattr(sizes, name) for name in _SIZES.split()},
        "machine": sizes.machine.name,
        "ram_bytes": sizes.machine.ram,
        "experts": footprint.layout.name,
        "cached_experts": sizes.slots,
        "machines": footprint.machines,
        "helper_expert_cache_bytes": _helper(sizes).expert_cache_bytes if footprint.machines > 1 else None,
        "batch": sizes.options.batch,
        "mirror_bytes_per_second": sizes.machine.mirror_speeds,
        "trunk_bits": sizes.trunk_bits or "stored",
        "converting_disk_bytes": footprint.source_bytes + footprint.disk_bytes,
        "free_disk_bytes": _free_disk(sizes),
        **asdict(forecast),
        "advice": advice(sizes, forecast),
    }


def _memory(sizes: Sizes) -> list[tuple[str, str, str]]:
    footprint, kv_bits = sizes.footprint, sizes.options.kv_bits
    notes = {
        "trunk": f"narrowed to {sizes.trunk_bits} bits" if sizes.trunk_bits else "as stored",
        "latent cache": f"{sizes.context:,} tokens" + (f" at {kv_bits} bits" if kv_bits else ""),
        "snapshots": f"{sizes.prefix_entries} states to continue from",
        "batch": f"state and context for {sizes.options.batch - 1} more replies",
        "drafts": "their gain is not forecast; a state to go back to"
        + ", and the draft model" * bool(sizes.options.draft_model_bytes),
        "mirrors": "their read buffers",
        "activations": f"{sizes.pass_rows:,} rows a pass",
        "vision": f"images of up to {sizes.image_tokens:,} tokens" if sizes.image_tokens else "",
        "expert cache": f"{sizes.slots:,} of {footprint.max_slots:,} {footprint.layout.name} experts"
        + (f", smaller in {len(footprint.smaller_slots)} layers" if footprint.smaller_slots else ""),
    }
    notes["trunk"] += f", {8 * sizes.trunk_bytes / footprint.trunk_weights:.1f} bits a weight"
    memory = [(name, size, notes.get(name, "")) for name, size in sizes.lines.items()]
    memory += [("peak", sizes.peak_bytes, f"the floor is {format_size(sizes.floor_bytes)}")]
    memory += [("budget", sizes.budget_bytes, f"{sizes.budget_bytes / GiB:.1f} of {sizes.machine.ram / GiB:.1f} GiB")]
    return [(name, format_size(size) if size else "-", note) for name, size, note in memory]


def _verdict(sizes: Sizes) -> str:
    return f"{'Fits' if sizes.fits else 'Does not fit'} on {sizes.machine.name}.{sizes.machine.holders()}"


def _remarks(sizes: Sizes, f: Forecast) -> list[str]:
    footprint, free, disk = sizes.footprint, _free_disk(sizes), format_size(sizes.disk_bytes)
    disk += (
        f", and {format_size(footprint.source_bytes + footprint.disk_bytes)} while converting"
        if footprint.source_bytes
        else ""
    )
    disk += "" if free is None else f"; {format_size(free)} is free"
    paging = f"A budget above {format_size(sizes.machine.safe_budget)} risks paging, which the forecast leaves out."
    rates = " + ".join(f"{speed / GB:.3g}" for speed in (f.disk_bytes_per_second, *sizes.machine.mirror_speeds))
    remarks = [f"Disk: {disk}. It reads {rates} GB/s{', with full mirrors' * bool(sizes.machine.mirror_speeds)}."]
    if footprint.machines > 1:
        cache = format_size(_helper(sizes).expert_cache_bytes)
        remarks += [
            f"This is the first of {footprint.machines} such machines. Each other has {cache} of cache, and no trunk."
        ]
    return remarks + [paging] * (sizes.budget_bytes > sizes.machine.safe_budget)


def _speeds(sizes: Sizes, f: Forecast) -> tuple[str, dict[str, str]]:
    basis = "the chip's nominal speeds; no Mac has run this yet" if sizes.machine.chip else "speeds measured now"
    return f"Forecast, from {basis}:", {
        "hit rate": f"{f.hit_rate:.0%} ({f.hit_rate_source})",
        "decode": "{:.3g} tok/s ({:.2g} to {:.2g})".format(f.decode_tps, *f.decode_tps_range)
        + f", {f.decode_tps_at_full_context:.2g} with the context full"
        + f", for {sizes.options.batch} replies together" * (sizes.options.batch > 1),
        "prefill": "{:.3g} tok/s ({:.3g} to {:.3g})".format(f.prefill_tps, *f.prefill_tps_range),
        "load": format_seconds(f.load_seconds),
        "first token": f"{format_seconds(f.first_token_seconds)} for {min(PROMPT, sizes.context)} prompt tokens",
        "answer": f"{format_seconds(f.answer_seconds)} for {ANSWER:,} tokens",
        "limited by": f.limited_by,
    }


def as_text(sizes: Sizes, forecast: Forecast) -> str:
    memory = (f"  {name:14}{size:>10}  {note}".rstrip() for name, size, note in _memory(sizes))
    lines = [_verdict(sizes), "", *memory, "", *_remarks(sizes, forecast)]
    if sizes.fits:
        heading, rows = _speeds(sizes, forecast)
        lines += ["", heading, *(f"  {name:14}{text}" for name, text in rows.items())]
    return "\n".join([*lines, "", advice(sizes, forecast)])


def as_html(sizes: Sizes, forecast: Forecast) -> str:
    heading, rows = _speeds(sizes, forecast)
    remarks = " ".join([*_remarks(sizes, forecast), advice(sizes, forecast)])
    return (
        table(_verdict(sizes), _memory(sizes)) + table(heading, rows.items()) * sizes.fits + f"<p>{escape(remarks)}</p>"
    )
