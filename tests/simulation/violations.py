"""What the simulation can find. Any other exception is a mistake in the code that ran, and is not a finding."""

from enum import Enum


class Fault(Enum):
    WRONG_TOKENS = "a request got other tokens than the model gives"
    WRONG_TEXT = "a request got the right tokens with the wrong text"
    WRONG_END = "a request ended in the wrong way"
    OUTPUT_AFTER_END = "a request got output after its end"
    NEVER_ENDS = "a request never ended"
    LEAKED_REQUEST = "a service kept a request that had ended"
    LEAKED_BLOCKS = "blocks or state slots stayed in use after the last request"
    WRONG_VICTIM = "a sequence was preempted while a less urgent one ran on"
    INVALID_STEP = "a step broke the protocol or the worker's capacity"
    WRONG_WINDOW = "a sliding window's blocks did not hold the sequence's KV"
    WRONG_ADAPTER = "a sequence ran on other weights than its adapter's"
    LEAKED_ADAPTER = "an adapter's slot stayed in use after the last request"
    WRONG_FORMAT = "a block was asked of a worker with another KV format"
    WRONG_MIRROR = "a worker and the scheduler disagreed on the cached blocks when all was quiet"
    UNWRITTEN_MEMORY = "a step read a block or a state slot that no step had written"


class ViolationError(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(f"{fault.value}: {detail}")
        self.fault = fault


def require(condition: bool, fault: Fault, detail: str) -> None:
    if not condition:
        raise ViolationError(fault, detail)
