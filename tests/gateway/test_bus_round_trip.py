"""What the gateway accepts is valid on the bus. The requests are drawn from each port's own JSON schema."""

import random
from contextlib import suppress

import msgpack
import pytest

from tests.gateway.fakes import AnsweringTable
from tests.gateway.http.serving import in_event_loop, serve
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_gateway.http.app import create_app
from tokenbus_gateway.sdk_server.commands import parse_command, parse_request
from tokenbus_gateway.size_limit import SizeLimit

NUM_DRAWS = 150  # for each route
MIN_ACCEPTED = 15
MAX_OPTIONAL_FIELDS = 3  # of one object; with more, few requests would be valid
ROUTE = Route(request_id="", attempt=0, gateway="", detokenizer="")
TEXTS = ["a", "first", "", "é🦀", "\x00", "7", '{"a": 1}', "2026-01-01T00:00:00+00:00"]
MESSAGE = {"role": "user", "content": "a"}
ANY_VALUES = [None, True, -1, 2**63, 0.5, "a", [], [1, None], {}, {"type": "string", "default": None}, MESSAGE]

OPENAPI = create_app(AnsweringTable()).openapi()
BODY_SCHEMAS = {
    path: methods["post"]["requestBody"]["content"]["application/json"]["schema"]
    for path, methods in OPENAPI["paths"].items()
    if "post" in methods
}


def draw(schema, definitions, rng):
    """A value that fits the schema, as far as its types and bounds go. Numbers lie at their bounds."""
    if "$ref" in schema:
        return draw(definitions[schema["$ref"].rpartition("/")[2]], definitions, rng)
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return draw(rng.choice(members), definitions, rng)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type"):
        case "object":
            return draw_object(schema, definitions, rng)
        case "array":
            length = rng.randint(schema.get("minItems", 0), 2)
            return [draw(schema.get("items", {}), definitions, rng) for _ in range(length)]
        case "integer" | "number":
            return int(rng.choice([1, schema.get("minimum", 0), schema.get("maximum", 2)]))
        case "string":
            return rng.choice(TEXTS[:2] if "pattern" in schema else TEXTS)
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
    return rng.choice(ANY_VALUES)


def draw_object(schema, definitions, rng):
    if "properties" not in schema:
        values = schema.get("additionalProperties")
        return {rng.choice(TEXTS): draw(values if isinstance(values, dict) else {}, definitions, rng)}
    fields = schema["properties"]
    optional_names = rng.choices(list(fields), k=rng.randint(0, MAX_OPTIONAL_FIELDS))
    tags = [name for name, field in fields.items() if name == "type" and "const" in field]
    return {name: draw(fields[name], definitions, rng) for name in schema.get("required", []) + tags + optional_names}


def assert_survives_the_bus(request):
    packed = encode(Encode(route=ROUTE, request=request, recovery_timeout=1))
    assert unpack(encode(decode(packed))) == unpack(packed)


def unpack(packed):
    return msgpack.unpackb(packed, strict_map_key=False)


@pytest.mark.parametrize("path", BODY_SCHEMAS)
@in_event_loop
async def test_what_an_http_route_accepts_survives_the_bus(path):
    rng = random.Random(0)
    num_accepted = 0
    async with serve() as frontend:
        requests = frontend.table.tokenizer_inputs
        for _ in range(NUM_DRAWS):
            body = draw(BODY_SCHEMAS[path], OPENAPI["components"]["schemas"], rng)
            response = await frontend.http.post(path, json=body)
            assert response.status_code < 500, body
            if requests:
                num_accepted += 1
                assert_survives_the_bus(requests[-1])  # the choices differ only in their prompts and seeds
            requests.clear()
    assert num_accepted >= MIN_ACCEPTED


@in_event_loop
async def test_what_the_sdk_port_accepts_survives_the_bus():
    rng = random.Random(0)
    schema = InferenceRequest.model_json_schema()
    table = AnsweringTable()
    for _ in range(10 * NUM_DRAWS):
        fields = draw(schema, schema["$defs"], rng)
        input_name = rng.choice(["prompt", "chat"])
        for name in (input_name, "sampling"):
            fields[name] = draw(schema["properties"][name], schema["$defs"], rng)
        command = parse_command(msgpack.packb({"type": "generate", "id": 1, "request": fields}))
        with suppress(RequestError):
            table.open(parse_request(command, SizeLimit(1 << 20)), lambda chunk: None, now=0)
        table.answer()
    assert len(table.tokenizer_inputs) >= 10 * MIN_ACCEPTED
    for request in table.tokenizer_inputs:
        assert_survives_the_bus(request)
