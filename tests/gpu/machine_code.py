"""What a compiled kernel's machine code shows: its registers, its spills and its use of the tensor cores."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z]\w*)([^;]*);")
BRANCH_TARGET = re.compile(r"0x([0-9a-f]+)\s*$")


@dataclass(frozen=True)
class MachineCode:
    name: str
    shared_memory_bytes: int
    num_registers: int
    spill_bytes: int  # of a thread's stack, which a Triton kernel uses for nothing else
    loop_mma_opcodes: frozenset[str]  # the tensor-core instructions inside loops, such as HMMA, HGMMA or UTCHMMA
    mma_opcodes: frozenset[str]  # the same, anywhere


def read_machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    num_registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    return MachineCode(
        name=kernel.name,
        shared_memory_bytes=kernel.metadata.shared,
        num_registers=num_registers,
        spill_bytes=stack_bytes,
        loop_mma_opcodes=_loop_mma_opcodes(listing),
        mma_opcodes=frozenset(opcode for _, opcode, _ in INSTRUCTION.findall(listing) if opcode.endswith("MMA")),
    )


def _loop_mma_opcodes(listing):
    """A loop is the code between a backward branch and its target."""
    loops = []
    mma_instructions = []
    for hex_address, opcode, operands in INSTRUCTION.findall(listing):
        address = int(hex_address, 16)
        if opcode.endswith("MMA"):
            mma_instructions.append((address, opcode))
        elif opcode == "BRA" and (target := BRANCH_TARGET.search(operands)):
            loops.append(range(int(target[1], 16), address))
    return frozenset(opcode for address, opcode in mma_instructions if any(address in loop for loop in loops))
