"""Finds, in sm_90's machine code, a write to a register that an asynchronous matrix product may still read.

Triton and the assembler both let that through, and it shows on a card only now and then.
"""

import re
import subprocess
import tempfile

import triton

_WIDE_RESULTS = {r"LDSM\S*\.4|\.128": 4, r"LDSM\S*\.2|\.64|\.WIDE|CS2R": 2, "": 1}


def overwritten_operands(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = []
    for label in re.finditer(r"^(\.L_x_\d+):", code, re.MULTILINE):
        if (end := code.find(f"BRA `({label[1]})", label.end())) > 0:  # a loop, which is followed twice
            found += _check(2 * re.findall(r"\*/\s+(?:@\S+\s+)?(.*?) ?;", code[label.end() : end]))
    return found


def _check(instructions):
    running, newest = [], set()  # the registers that each committed group of products reads
    for instruction in instructions:
        if wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)", instruction):
            running = running[max(0, len(running) - int(wait[1], 16)) :]
        elif "GMMA" in instruction:
            if operand := re.match(r"\S+ R\d+, R(\d+),", instruction):
                newest |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in instruction:
                running, newest = [*running, newest], set()
        elif write := re.match(r"(\S+) R(\d+)\b", instruction):
            width = next(count for pattern, count in _WIDE_RESULTS.items() if re.search(pattern, write[1]))
            if newest.union(*running) & set(range(int(write[2]), int(write[2]) + width)):
                yield instruction
