"""Counting instructions in the assembly listing that Mesa prints for a kernel."""

import re
from collections import Counter
from typing import NamedTuple

_QUARTER_RATE = {"convert", "bfeil", "bfi", "extr", "asr", "imad", "shrh", "shlh", "popcount"}
_FLOATING = {"ffma", "fmul", "fadd", "hfma", "hmul", "hadd"}
_MATRIX_MARK = "floor"  # This instruction marks the stand-in for a matrix product. See builtins.h.
_MATRIX_CYCLES = 16  # The cycles that each lane spends on one 8 × 8 × 8 product.
_STAND_IN_INSTRUCTIONS = 3  # The instructions that take that product's place in the listing.


class Counts(NamedTuple):
    """The instructions, by type, that one thread executes in one run through a piece of code."""

    instructions: int
    quarter_rate: int
    floating: int
    device_loads: int
    threadgroup_loads: int
    barriers: int

    @property
    def cycles(self) -> int:
        """The estimated cycles. Shifts, conversions and integer products use a second, quarter-rate pipeline."""
        return max(self.instructions, 4 * self.quarter_rate)


class Listing:
    """Mesa's listing of one kernel, parsed into basic blocks and loops."""

    def __init__(self, text: str) -> None:
        statistics = re.search(r"(\d+) gprs, \d+ uniforms, (\d+) scratch, (\d+) threads", text)
        assert statistics, "the listing has no statistics"
        self.registers = (int(statistics[1]) + 1) // 2  # These are 32-bit registers, and Mesa counts 16-bit halves.
        self.scratch_bytes, self.max_threads = int(statistics[2]), int(statistics[3])

        # The kernel is printed three times as it is compiled, and the third time has its registers and spills.
        final = re.split(r"(?m)^(?=block0 \{)", text)[3]
        self._blocks: dict[int, Counter[str]] = {}
        self._loops: list[range] = []
        for number, body, edges in re.findall(r"(?ms)^block(\d+) \{\n(.*?)^\}([^\n]*)", final):
            lines = filter(str.strip, body.splitlines())
            self._blocks[int(number)] = Counter(line.split(" = ")[-1].split()[0] for line in lines)
            targets = map(int, re.findall(r"block(\d+)", edges.split("from")[0]))
            self._loops += [range(target, int(number) + 1) for target in targets if target <= int(number)]

    def whole(self) -> Counts:
        """Returns the counts for the whole kernel, with each loop's body counted once."""
        return self._count(range(max(self._blocks) + 1))

    def main_loop(self) -> Counts:
        """Returns the counts for the innermost loop that has the most floating-point instructions."""
        innermost = [a for a in self._loops if not any(b.start > a.start and b.stop <= a.stop for b in self._loops)]
        return max(map(self._count, innermost), key=lambda counts: counts.floating)

    def _count(self, blocks: range) -> Counts:
        operations = sum((self._blocks[number] for number in blocks if number in self._blocks), Counter[str]())
        matrix_products = operations[_MATRIX_MARK]
        return Counts(
            instructions=operations.total() + matrix_products * (_MATRIX_CYCLES - _STAND_IN_INSTRUCTIONS),
            quarter_rate=sum(operations[name] for name in _QUARTER_RATE),
            floating=sum(operations[name] for name in _FLOATING) + matrix_products * (_MATRIX_CYCLES - 2),
            device_loads=operations["device_load"],
            threadgroup_loads=operations["local_load"],
            barriers=operations["threadgroup_barrier"],
        )
