"""Random damage to JSON values, bytes and files, for `fuzz.py`."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any

from mlx_kimi.checkpoint.gguf import header

# Replacement values that tend to expose missing checks.
NUMBERS = [0, 1, -1, 2, 3, 7, 8, 31, 32, 255, 256, 4096, 2**16, 2**23, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, -(2**40)]
VALUES: list[Any] = [*NUMBERS, 0.5, 32.0, 1e39, 10**400, float("nan"), float("inf"), None, True, False]
VALUES += [[], {}, [[]], [0], {"a": 1}, "", "a", "0", "..", "/", "\0", "\ud800", "a" * 300]


def changed_json(value: Any, random: Random) -> Any:
    """Returns a copy of a JSON value with one part replaced, nudged or removed. Shallow parts are chosen more often."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.08:
        if type(value) is int and random.random() < 0.4:
            return random.choice([value + 1, value - 1, 2 * value, value // 2, float(value % 2**53), str(value)])
        return copy.deepcopy(random.choice(VALUES))
    keys = list(value) if isinstance(value, dict) else range(len(value))
    value = copy.copy(value)
    weights = [1 + min(len(str(value[key])) // 40, 40) for key in keys]  # Larger parts are chosen more often.
    key: Any = random.choices(keys, weights)[0]
    roll = random.random()
    if roll < 0.1:
        del value[key]
    elif roll < 0.15:
        value[key] = value[random.choice(keys)]
    else:
        value[key] = changed_json(value[key], random)
    return value


def changed_bytes(data: bytes, random: Random, end: int | None = None) -> bytes:
    """Returns `data` cut short or overwritten, starting at a random offset below `end`."""
    changed = bytearray(data)
    offset = random.randrange(end or len(data))
    roll = random.random()
    if roll < 0.05:
        return data[:offset]
    if roll < 0.5:
        changed[offset] = random.choice([0, 1, 127, 255, changed[offset] ^ (1 << random.randrange(8))])
    elif roll < 0.9:
        size = random.choice([2, 4, 8])
        changed[offset : offset + size] = (random.choice(NUMBERS) % 256**size).to_bytes(size, "little")
    else:
        changed[offset : offset + 2000] = random.choice([random.randbytes(2000), b"\xff" * 2000, bytes(2000)])
    return bytes(changed)


def changed_file(path: Path, random: Random) -> bytes:
    """Returns a file's contents with one random change, which is usually in its header or its JSON."""
    data = path.read_bytes()
    if random.random() < 0.2:
        return changed_bytes(data, random)
    if path.suffix == ".gguf":
        header_end = header.read(path).length
        # The vocabulary is most of the header, so half of the changes skip it.
        start = max(data.rfind(b"tokenizer."), 0) if random.random() < 0.5 else 0
        return data[:start] + changed_bytes(data[start:], random, header_end - start)
    if path.suffix in (".safetensors", ".state"):
        header_end = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(data[8:header_end])
        if path.suffix == ".state" and random.random() < 0.6:
            metadata = entries["__metadata__"]
            for key in metadata:
                metadata[key] = json.dumps(changed_json(json.loads(metadata[key]), random))
        else:
            entries = changed_json(entries, random)
        text = json.dumps(entries).encode()
        return len(text).to_bytes(8, "little") + text + data[header_end:]
    with suppress(ValueError):  # Try the whole file as JSON.
        return json.dumps(changed_json(json.loads(data), random)).encode()
    with suppress(ValueError):  # Try the first line as JSON, as in a JSON Lines file or a .resume file.
        first, _, rest = data.partition(b"\n")
        return json.dumps(changed_json(json.loads(first), random)).encode() + b"\n" + rest
    return changed_bytes(data, random)


@contextmanager
def damaged(paths: list[Path], random: Random) -> Iterator[None]:
    """Damages one of the files until the block ends. A path that is listed several times is chosen more often."""
    path = random.choice(sorted(paths))
    original = path.read_bytes()
    path.write_bytes(changed_file(path, random))
    try:
        yield
    finally:
        path.write_bytes(original)
