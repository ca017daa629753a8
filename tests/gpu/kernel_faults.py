"""What a compiled kernel must meet on a card: it fits, it spills nothing, and it multiplies on the tensor cores."""

import re

from tests.gpu.machine_code import read_machine_code

MAX_TENSOR_MEMORY_COLUMNS = 512  # of sm_100
MIN_WGMMA_ROWS = 64
# A kernel with such a name spends its time in a loop of matrix products.
MATRIX_KERNEL_NAME = re.compile(r"(matmul|paged_attention)_kernel$")
# A product that Triton has not moved to the tensor cores keeps a blocked layout.
SCALAR_DOT = re.compile(r"\btt\.dot .*-> tensor<[^>]*#blocked")
DOT_ROWS = re.compile(r"\btt\.dot .*-> tensor<(\d+)x\d+x[a-z]")


def find_faults(kernel, card, needs_tensor_cores=True):
    """`kernel` is compiled for the card. Returns a sentence for each fault."""
    code = read_machine_code(kernel)
    faults = []
    if code.shared_memory_bytes > card.shared_memory_bytes:
        faults.append(f"takes {code.shared_memory_bytes} bytes of shared memory, of {card.shared_memory_bytes}")
    if (kernel.metadata.tmem_size or 0) > MAX_TENSOR_MEMORY_COLUMNS:
        faults.append(f"takes {kernel.metadata.tmem_size} columns of tensor memory, of {MAX_TENSOR_MEMORY_COLUMNS}")
    if code.spill_bytes:
        faults.append(f"spills {code.spill_bytes} bytes")
    if needs_tensor_cores and SCALAR_DOT.search(kernel.asm["ttgir"]):
        faults.append("has a tl.dot that does not run on the tensor cores")
    if needs_tensor_cores and MATRIX_KERNEL_NAME.search(code.name):
        faults += _hot_loop_faults(kernel, code, card)
    return faults


def _hot_loop_faults(kernel, code, card):
    # Triton removes a loop of one iteration, such as that over an adapter's rank.
    has_loop = "scf.for" in kernel.asm["ttgir"]
    opcodes = code.loop_mma_opcodes if has_loop else code.mma_opcodes
    if not opcodes:
        return ["has no tensor-core instruction in its loop"]
    has_large_tile = any(int(num_rows) >= MIN_WGMMA_ROWS for num_rows in DOT_ROWS.findall(kernel.asm["ttir"]))
    has_wgmma = any(opcode.endswith("GMMA") for opcode in opcodes)
    if card.capability == 90 and has_large_tile and not has_wgmma:
        return ["has a large tile and no wgmma in its loop"]
    return []
