# Up to four gateways, each on a port of these ranges: --scale gateway=4.
services:
  gateway:
    ports: !override
      - ${TOKENBUS_HOST:-127.0.0.1}:8000-8003:8000
      - ${TOKENBUS_HOST:-127.0.0.1}:5555-5558:5555
