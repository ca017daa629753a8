"""An encoder on transformers' modelling code, for the model types that have no code here. Its batches are padded."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.steps import NewSequence
from tokenbus_worker.runner.embedding.runner import token_type_ids

# A sequence shares a forward pass with a shorter one if it is at most this factor and this many tokens longer.
BUCKET_LENGTH_FACTOR = 1.25
BUCKET_EXTRA_TOKENS = 4


class TransformersEncoder:
    def __init__(self, files: ModelFiles, device: torch.device, dtype: str, trust_remote_code: bool) -> None:
        import transformers  # Any other worker is spared this import.

        transformers.utils.logging.disable_progress_bar()
        self._device = device
        self._is_reranker = files.is_reranker()
        auto_class = "AutoModelForSequenceClassification" if self._is_reranker else "AutoModel"
        if trust_remote_code:
            files.fetch_code(auto_class)
        files.weight_files()  # downloads the weights into the folder
        try:
            model = getattr(transformers, auto_class).from_pretrained(
                files.folder, dtype=dtype, trust_remote_code=trust_remote_code, use_safetensors=True
            )
        except Exception as error:  # transformers passes on whatever its parsers raise
            cause = " ".join(str(error).split())
            raise FatalError(f"cannot load {files.source}: {cause}") from None
        self._model = model.to(device).eval().requires_grad_(False)
        config = model.config.get_text_config()
        self.hidden_size: int = config.hidden_size
        self._takes_token_types = self._is_reranker and getattr(config, "type_vocab_size", 0) > 1
        self._pad_token_id: int | None = getattr(config, "pad_token_id", None)

    def __call__(self, sequences: list[NewSequence]) -> list[Tensor]:
        outputs = {}
        for bucket in self._buckets(sequences):
            for sequence, output in zip(bucket, self._forward(bucket), strict=True):
                outputs[sequence.sequence_id] = output[: len(sequence.token_ids)]
        return [outputs[sequence.sequence_id] for sequence in sequences]

    def _forward(self, sequences: list[NewSequence]) -> Tensor:
        """[num_seqs, max_seq_len, hidden_size], padded at the end, or a reranker's [num_seqs, 1]."""
        inputs = {
            "input_ids": self._pad([sequence.token_ids for sequence in sequences], self._pad_token_id or 0),
            "attention_mask": self._pad([[1] * len(sequence.token_ids) for sequence in sequences], 0),
        }
        if self._takes_token_types:
            inputs["token_type_ids"] = self._pad([token_type_ids(sequence) for sequence in sequences], 0)
        output = self._model(**inputs)
        result: Tensor = output.logits if self._is_reranker else output.last_hidden_state
        return result.float()

    def _pad(self, rows: list[list[int]], value: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(self._device)

    def _buckets(self, sequences: list[NewSequence]) -> Iterator[list[NewSequence]]:
        """Buckets of similar length, so that little of a forward pass is padding."""
        if self._is_reranker and self._pad_token_id is None:  # A decoder finds its last token by the padding's id.
            yield from ([sequence] for sequence in sequences)
            return
        remaining = sorted(sequences, key=lambda sequence: len(sequence.token_ids))
        while remaining:
            max_len = BUCKET_LENGTH_FACTOR * len(remaining[0].token_ids) + BUCKET_EXTRA_TOKENS
            bucket = [sequence for sequence in remaining if len(sequence.token_ids) <= max_len]
            remaining = remaining[len(bucket) :]
            yield bucket
