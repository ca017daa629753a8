# Workers on NVIDIA GPUs. Each replica sees them all, and claims a free one by a lock in the `gpus` volume.
services:
  worker: &gpus
    environment:
      TOKENBUS_DEVICE: cuda
    shm_size: 2gb # for NCCL, with TOKENBUS_TENSOR_PARALLEL
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
  prefill-worker: *gpus
