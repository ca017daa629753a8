"""A chat, a schema and a tool that the tests of several routes send."""

CHAT = [{"role": "user", "content": "Add 2 and 3."}]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {
    "type": "object",
    "properties": {"a": DIGIT, "b": DIGIT},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ADD_FUNCTION = {"name": "add", "parameters": SCHEMA}
