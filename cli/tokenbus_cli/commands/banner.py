"""What `tokenbus serve` prints once it is ready: its addresses, and a request to try."""

import json
import shlex

from tokenbus_cli.fleet.config import FleetConfig
from tokenbus_common.logs import as_text, log, stdout_stream
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import GatewaySettings

EXAMPLE_TEXT = "The capital of France is"
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def gateway_addresses(gateway: GatewaySettings) -> tuple[str, str]:
    """The HTTP URL and the SDK's address, for a client on this host."""
    host = LOOPBACK_FOR_WILDCARD.get(gateway.host, gateway.host)
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if gateway.ssl_certfile else "http"
    return f"{scheme}://{host}:{gateway.port}", f"tcp://{host}:{gateway.zmq_port}"


def print_banner(models: list[ModelInfo], config: FleetConfig) -> None:
    """The example is for the first model."""
    http_url, sdk_address = gateway_addresses(config.gateway)
    names = ", ".join(model.name for model in models)
    if config.process.json_output:
        log.info("ready", model=names, http=http_url, sdk=sdk_address)
        return
    print(
        f"\ntokenbus is serving {names}\n"
        f"  HTTP  {http_url} (with a live page)\n"
        f"  SDK   {sdk_address}\n"
        "\nTry it:\n"
        f"  {_example_command(models[0], http_url, needs_key=config.needs_key)}\n",
        file=as_text(stdout_stream()),
    )


def _example_command(model: ModelInfo, http_url: str, *, needs_key: bool) -> str:
    if model.is_reranker:
        route = "rerank"
        body = json.dumps({"query": EXAMPLE_TEXT, "documents": ["Paris is in France.", "Cats sleep a lot."]})
    elif model.is_embedding_model:
        route = "embeddings"
        body = json.dumps({"input": EXAMPLE_TEXT})
    else:
        route = "completions"
        body = json.dumps({"prompt": EXAMPLE_TEXT, "max_tokens": 16})
    authorization = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    return f"curl {http_url}/v1/{route}{authorization} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
