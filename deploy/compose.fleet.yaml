# Runs the models and tenants of fleet.toml in $TOKENBUS_FLEET, and follows its edits. See docs/deployment.md.
# The folder is mounted, since a mounted file would stay as it was when an editor replaces it.
x-fleet: &fleet
  volumes:
    - ${TOKENBUS_FLEET:-./deploy/fleet}:/fleet:ro
  environment:
    TOKENBUS_CONFIG: /fleet/fleet.toml
    TOKENBUS_BUS: tcp://scheduler

services:
  gateway: *fleet
  tokenizer: *fleet
  worker: *fleet
  prefill-worker: *fleet
  detokenizer: *fleet
  scheduler:
    <<: *fleet
    command: [scheduler, --bus, "tcp://0.0.0.0"]
