# Workers for the bus of another host, whose bus.key must be in the `keys` volume. See docs/deployment.md.
name: tokenbus-joined

services:
  worker:
    image: tokenbus:worker
    build:
      context: ..
      target: worker
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [worker, --gpu-lock-dir, /gpus]
    user: ${TOKENBUS_USER:-1000}
    init: true
    restart: unless-stopped
    stop_grace_period: 30s # past --drain-timeout
    network_mode: host # so that other hosts' workers can fetch KV blocks from it
    environment:
      TOKENBUS_BUS: ${TOKENBUS_BUS:?set it to tcp://THE_SCHEDULERS_HOST:5600}
      TOKENBUS_BUS_KEY: /keys/bus.key
      TOKENBUS_HEALTH_FILE: /tmp/healthy
      HF_HOME: /models
      HF_HUB_OFFLINE: ${HF_HUB_OFFLINE:-0}
      HF_TOKEN: ${HF_TOKEN:-}
    env_file:
      - path: ../.env
        required: false
    volumes:
      - keys:/keys
      - ${HF_HOME:-models}:/models
      - gpus:/gpus
      - cache:/cache
    healthcheck:
      test: [CMD-SHELL, "find /tmp/healthy -newermt '-10 seconds' | grep -q ."]
      interval: 10s
      start_period: 30m

volumes:
  keys:
  models:
  gpus:
  cache:
