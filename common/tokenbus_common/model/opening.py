"""Opening a model's files, in whichever form they come."""

from pathlib import Path

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles, split_hub_quant
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import ModelCopy


def open_model_files(
    model: str, revision: str | None, snapshot: str | None = None, download_dir: Path | None = None
) -> ModelFiles:
    """`model` is a folder, a Hub id, a GGUF file, or REPO:QUANT for one on the Hub."""
    path = Path(model)
    if path.is_dir() or not (path.is_file() or model.endswith(".gguf") or split_hub_quant(model)):
        return ModelFiles(model, revision, snapshot, download_dir)
    # This import is late because gguf brings numpy, which most services do without.
    from tokenbus_common.model.gguf.files import GgufFiles

    return GgufFiles(model, revision, snapshot, download_dir)


def open_served_files(served: ModelInfo, local: ModelCopy) -> ModelFiles:
    """This host's copy of the model that the scheduler serves. A copy that differs is refused."""
    model = local.model or served.source
    if model == served.source and not local.revision:
        files = open_model_files(model, served.commit, served.snapshot, local.download_dir)
    else:
        files = open_model_files(model, local.revision, download_dir=local.download_dir)
    is_another_commit = files.commit and served.commit and files.commit != served.commit
    if is_another_commit and files.hub_digest() != served.hub_digest:
        raise FatalError(f"refused: this is {model} at {files.commit}; the bus serves {served.name} at {served.commit}")
    if files.fingerprint() != served.fingerprint:
        raise FatalError(f"refused: the config or tokenizer of {model} differs from that of the bus's {served.name}")
    return files
