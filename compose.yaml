# The whole stack on one host: docker compose up. See docs/deployment.md.
name: tokenbus

x-environment: &environment
  TOKENBUS_BUS: tcp://scheduler:5600
  TOKENBUS_BUS_KEY: /keys/bus.key
  TOKENBUS_HEALTH_FILE: /tmp/healthy
  TOKENBUS_DOWNLOAD_DIR: ${TOKENBUS_DOWNLOAD_DIR:-}
  HF_HOME: /models
  HF_HUB_OFFLINE: ${HF_HUB_OFFLINE:-0}
  HF_TOKEN: ${HF_TOKEN:-}

x-service: &service
  image: tokenbus:light
  # Whichever service starts first makes the keys.
  entrypoint: [sh, -c, 'test -s /keys/sdk.pub || flock /keys tokenbus keygen /keys; exec tokenbus "$$@"', tokenbus]
  user: ${TOKENBUS_USER:-1000}
  init: true
  restart: unless-stopped
  environment: *environment
  env_file:
    - path: .env # for any other TOKENBUS_* setting
      required: false
  volumes:
    - keys:/keys
    - ${HF_HOME:-models}:/models
    - gpus:/gpus
    - cache:/cache
  healthcheck:
    test: [CMD-SHELL, "find /tmp/healthy -newermt '-10 seconds' | grep -q ."]
    interval: 10s
    start_period: 30m # the first start downloads the model

services:
  gateway:
    <<: *service
    command: [gateway, --host, 0.0.0.0, --port, "8000", --zmq-port, "5555"]
    ports:
      - ${TOKENBUS_HOST:-127.0.0.1}:${TOKENBUS_PORT:-8000}:8000
      - ${TOKENBUS_HOST:-127.0.0.1}:${TOKENBUS_ZMQ_PORT:-5555}:5555
    depends_on: [tokenizer, scheduler, worker, detokenizer] # so that it stops first, and they serve its drain
    stop_grace_period: 100s # past --graceful-termination-timeout
    healthcheck:
      test: python -c "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"
      interval: 10s
      start_period: 30m

  tokenizer:
    <<: *service
    command: [tokenizer]
    environment:
      <<: *environment
      TOKENBUS_TRUST_REMOTE_CODE: ${TOKENBUS_TRUST_REMOTE_CODE:-}

  scheduler:
    <<: *service
    # This builds the image of the other light services too. Compose cannot build one tag several times at once.
    build:
      context: .
      target: light
    command: [scheduler, "${TOKENBUS_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --bus, "tcp://0.0.0.0:5600"]
    environment:
      <<: *environment
      TOKENBUS_DISK_CACHE: ${TOKENBUS_DISK_CACHE:-}
      TOKENBUS_SERVED_MODEL_NAME: ${TOKENBUS_SERVED_MODEL_NAME:-}
      TOKENBUS_LORA_ADAPTERS: ${TOKENBUS_LORA_ADAPTERS:-}
      TOKENBUS_ROPE_SCALING: ${TOKENBUS_ROPE_SCALING:-}
      TOKENBUS_ROPE_FACTOR: ${TOKENBUS_ROPE_FACTOR:-}
      TOKENBUS_WATERMARK_GAMMA: ${TOKENBUS_WATERMARK_GAMMA:-}
      TOKENBUS_WATERMARK_DELTA: ${TOKENBUS_WATERMARK_DELTA:-}

  worker:
    <<: *service
    image: tokenbus:worker
    build:
      context: .
      target: worker
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [worker, --gpu-lock-dir, /gpus]
    stop_grace_period: 30s # past --drain-timeout
    environment: &worker-environment
      <<: *environment
      TOKENBUS_TRUST_REMOTE_CODE: ${TOKENBUS_TRUST_REMOTE_CODE:-}
      TOKENBUS_QUANTIZE: ${TOKENBUS_QUANTIZE:-}
      TOKENBUS_WEIGHT_CACHE_SIZE: ${TOKENBUS_WEIGHT_CACHE_SIZE:-}
      TOKENBUS_KV_CACHE_DTYPE: ${TOKENBUS_KV_CACHE_DTYPE:-}
      TOKENBUS_DETERMINISTIC: ${TOKENBUS_DETERMINISTIC:-}
      TOKENBUS_SWAP_SPACE: ${TOKENBUS_SWAP_SPACE:-}
      TOKENBUS_DISK_CACHE: ${TOKENBUS_DISK_CACHE:-}
      TOKENBUS_DISK_CACHE_SIZE: ${TOKENBUS_DISK_CACHE_SIZE:-}
      TOKENBUS_PHASE: ${TOKENBUS_PHASE:-}
      TOKENBUS_SPECULATE: ${TOKENBUS_SPECULATE:-}
      TOKENBUS_DRAFT_MODEL: ${TOKENBUS_DRAFT_MODEL:-}

  # TOKENBUS_PHASE=decode docker compose up --scale prefill-worker=1
  prefill-worker:
    <<: *service
    image: tokenbus:worker
    command: [worker, --gpu-lock-dir, /gpus, --phase, prefill]
    stop_grace_period: 30s
    environment: *worker-environment
    deploy:
      replicas: 0

  detokenizer:
    <<: *service
    command: [detokenizer]

volumes:
  keys:
  models:
  gpus:
  cache:
