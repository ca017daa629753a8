# Opens the bus to other hosts. It stays encrypted, and admits only holders of bus.key.
services:
  scheduler:
    ports:
      - ${TOKENBUS_BUS_HOST:-0.0.0.0}:5600:5600
      - ${TOKENBUS_BUS_HOST:-0.0.0.0}:5601:5601
  # Other hosts' workers fetch KV blocks from these, at the address by which they know the scheduler.
  worker: &on-the-host
    network_mode: host
    environment:
      TOKENBUS_BUS: tcp://${TOKENBUS_BUS_HOST:-0.0.0.0}:5600
  prefill-worker: *on-the-host
