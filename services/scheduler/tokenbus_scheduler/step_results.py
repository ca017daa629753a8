"""What follows from a step's result: tokens are appended and passed on, and finished sequences end."""

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.output import DirectResult
from tokenbus_common.protocol.steps import StepResult
from tokenbus_scheduler.output_router import OutputRouter
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence_table import SequenceTable


def process_result(result: StepResult, group: GroupScheduler, sequences: SequenceTable, max_seq_len: int) -> Outbox:
    """Returns the messages for detokenizers and gateways. No group can hold a sequence longer than `max_seq_len`.

    A sequence that was cancelled or preempted while the step was in flight is not running, and its rows are dropped.
    """
    outbox = _process_other_outputs(result, group, sequences)
    stop_rows = _stop_rows(result)
    router = OutputRouter(result)
    # The loop runs for every sampled token, so it reads these through locals.
    running = group.running
    detokenizers = router.detokenizers
    attempts = router.attempts
    for row, (sequence_id, token_id) in enumerate(zip(result.sequence_ids, result.token_ids, strict=True)):
        sequence = running.get(sequence_id)
        if sequence is None:
            continue
        detokenizers[row] = sequence.detokenizer
        attempts[row] = sequence.attempt
        if len(sequence.token_ids) < sequence.fast_append_until and row not in stop_rows:
            sequence.token_ids.append(token_id)
            continue

        if not sequence.output_started:
            outbox.append((sequence.detokenizer, sequence.start_output()))
        group.append_token(sequence, token_id)
        seq_len = len(sequence.token_ids)
        if row in stop_rows:
            router.finish_reasons[row] = "stop"
            outbox += sequences.finish(sequence)
        elif seq_len >= sequence.max_len or seq_len >= max_seq_len:
            router.finish_reasons[row] = "length"
            outbox += sequences.finish(sequence)
        elif seq_len >= group.max_seq_len:  # The sequence goes on in a group with a larger KV cache.
            group.remove(sequence)
            sequences.requeue(sequence)
    return outbox + router.messages()


def _stop_rows(result: StepResult) -> set[int]:
    """The rows that hold a stop token. A sequence with several rows stops at its last."""
    if not result.stopped_ids:
        return set()
    last_rows = {sequence_id: row for row, sequence_id in enumerate(result.sequence_ids)}
    return {last_rows[sequence_id] for sequence_id in result.stopped_ids if sequence_id in last_rows}


def _process_other_outputs(result: StepResult, group: GroupScheduler, sequences: SequenceTable) -> Outbox:
    """What a result has besides sampled tokens: prompt logprobs, embeddings and failures."""
    outbox: Outbox = []
    for sequence_id, logprobs in result.prompt_logprobs.items():
        if sequence := group.running.get(sequence_id):
            sequence.prompt_logprobs += logprobs
    for sequence_id, embedding in result.embeddings.items():
        if sequence := group.running.get(sequence_id):
            outbox += sequences.finish(sequence)
            outbox.append((sequence.route.gateway, DirectResult(attempt=sequence.attempt, embedding=embedding)))
    for sequence_id, cause in result.failures.items():
        if sequence := group.running.get(sequence_id):
            outbox += sequences.fail(sequence, "invalid_request", cause)
    return outbox
