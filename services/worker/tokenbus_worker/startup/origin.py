"""What a model was loaded from and for. A worker holds every later welcome against this record."""

from dataclasses import dataclass

from tokenbus_common.model.embedding_config import MODEL_CONFIG
from tokenbus_common.model.files import PROCESSOR_FILES, SENTENCE_TRANSFORMERS_FILES, ModelFiles
from tokenbus_common.protocol.control import Capacity, Welcome

# A loaded model depends on these small files, and not on chat templates or generation_config.json.
LOAD_TIME_FILES = ["config.json", "tokenizer.json", MODEL_CONFIG, *SENTENCE_TRANSFORMERS_FILES, *PROCESSOR_FILES]


@dataclass(frozen=True)
class ModelOrigin:
    welcome: Welcome
    capacity: Capacity  # under that welcome's limits
    file_hashes: dict[str, str]
    rope_depends_on_length: bool = False


def hash_model_files(files: ModelFiles) -> dict[str, str]:
    return files.file_hashes(LOAD_TIME_FILES)
