"""A gateway and an operator speak to a bus one version back."""

import msgpack
import pytest

from tests.common.protocol.pinning import FIRST_PINNED_PROTOCOL, incompatibilities, read_pins, todays_pins, unpack
from tests.model_info import WELCOME
from tokenbus_common.protocol.codec import InvalidAttemptError, decode, encode
from tokenbus_common.protocol.control import PROTOCOL
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode

ROUTE = Route(request_id="", attempt=5, gateway="", detokenizer="")


def sent_fields(**request):
    return unpack(encode(Encode(route=ROUTE, request=InferenceRequest(**request), recovery_timeout=1)))


@pytest.mark.parametrize("protocol", range(max(FIRST_PINNED_PROTOCOL, PROTOCOL - 1), PROTOCOL + 1))
def test_the_stored_messages_are_read_and_sent_as_their_version_does(protocol):
    assert incompatibilities(read_pins(protocol)) == []


def test_every_message_and_field_is_pinned():
    def unpacked(pins):
        return pins | {"messages": {name: unpack(bytes.fromhex(text)) for name, text in pins["messages"].items()}}

    assert unpacked(todays_pins()) == unpacked(read_pins(PROTOCOL)), "run python -m tests.common.protocol.pinning"


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("accepted", lambda fields: fields.pop("num_prompt_tokens"), "accepted cannot be read"),
        ("accepted", lambda fields: fields.update(queue=1), "accepted.queue is no longer read or sent"),
        ("cancel", lambda fields: fields.update(attempt="3"), "cancel.attempt was '3', and is 3"),
        ("cancel", lambda fields: fields.update(type="abort"), "cancel cannot be read"),
    ],
)
def test_a_message_that_an_older_version_had_in_another_form_is_found(name, change, problem):
    pins = todays_pins()
    fields = unpack(bytes.fromhex(pins["messages"][name]))
    change(fields)
    pins["messages"][name] = msgpack.packb(fields).hex()
    (found,) = incompatibilities(pins)
    assert found.startswith(problem)


def test_a_changed_default_and_a_lost_choice_are_found():
    pins = todays_pins()
    pins["defaults"]["request.sampling.top_k"] = "50"
    pins["choices"]["failed.code"] += " teapot"
    default, choice = incompatibilities(pins)
    assert "top_k was '50', and is '0'" in default
    assert choice == "failed.code no longer takes ['teapot']"


def test_a_request_carries_only_what_differs_from_the_defaults():
    message = {"role": "user", "content": "a", "tool_calls": []}
    fields = sent_fields(task="generate", chat={"messages": [message]}, sampling={"top_p": 1, "seed": 0, "stop": []})
    assert fields["request"] == {"chat": {"messages": [{"role": "user", "content": "a"}]}, "sampling": {"seed": 0}}


def test_a_map_that_equals_its_default_keeps_its_order():
    tool = {"function": {"name": "f", "parameters": {"properties": {}, "type": "object"}}}
    fields = sent_fields(chat={"messages": [{"role": "user"}], "tools": [tool]})
    (decoded,) = decode(msgpack.packb(fields)).request.chat.tools
    assert list(decoded.function.parameters) == ["properties", "type"]


def test_a_newer_field_fails_only_its_request_and_says_why():
    fields = sent_fields(prompt="a")
    fields["request"]["sampling"] = {"top_a": 0.5}
    with pytest.raises(InvalidAttemptError) as caught:
        decode(msgpack.packb(fields))
    failed = caught.value.to_failed()
    assert (failed.attempt, failed.code) == (5, "invalid_request")
    assert failed.message.startswith("sampling.top_a: this field is not supported until this model's services")


def test_unknown_fields_of_a_welcome_are_ignored():
    fields = unpack(encode(WELCOME))
    for part in (fields, fields["model"], fields["settings"]):
        part["unknown"] = 1
    assert decode(msgpack.packb(fields)) == WELCOME
