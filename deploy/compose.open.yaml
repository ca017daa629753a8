# Opens the bus to other hosts. It stays encrypted, and admits only holders of bus.key.
services:
  scheduler:
    ports:
      - ${TOKENBUS_BUS_HOST:-0.0.0.0}:5600:5600
      - ${TOKENBUS_BUS_HOST:-0.0.0.0}:5601:5601
