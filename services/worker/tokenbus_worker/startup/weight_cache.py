"""Finding a model's folder in the weight cache, by all that decides its packed matrices."""

import torch

from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.arithmetic import GIB
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.weight_cache import WeightCache, hash_key
from tokenbus_worker.startup.kernel_version import KERNEL_VERSION
from tokenbus_worker.weights.cache_folder import CacheFolder, default_cache_dir


def open_weight_cache(files: ModelFiles, loader: WeightLoader, settings: WorkerSettings) -> WeightCache | None:
    """None if the cache is turned off or unusable, or if the backend has no use for one."""
    serializer = loader.backend.serializer
    if serializer is None or settings.weight_cache_size == 0:
        return None
    try:
        folder = CacheFolder(
            cache_dir=settings.weight_cache_dir or default_cache_dir(),
            model_key=_model_key(files, loader, settings),
            max_bytes=int(settings.weight_cache_size * GIB),
            num_threads=loader.device.threads,
        )
    except OSError as error:
        log.warning("loading without the weight cache; see --weight-cache-dir", cause=str(error))
        return None
    return WeightCache(folder, serializer)


def _model_key(files: ModelFiles, loader: WeightLoader, settings: WorkerSettings) -> str:
    # `weights_digest` reads only samples, and hashing whole files would take longer than loading the cache.
    # But any write changes a file's ctime, which, unlike its mtime, cannot be set back.
    statuses = [path.stat() for path in files.weight_files()]
    file_versions = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    model = (files.fingerprint(), files.weights_digest(), file_versions)
    flags = (settings.dtype, settings.quantize, loader.parallel_group.world_size)
    # With the kernel version in the key, no change to the rounding or to a layout can meet a stale entry.
    code = (KERNEL_VERSION, loader.backend.name, torch.backends.cpu.get_cpu_capability())
    return hash_key((model, flags, code))
