"""How a template's model marks its reasoning, and how a request turns that reasoning up, down or off."""

from dataclasses import dataclass
from typing import Literal, get_args

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.records import ReasoningMarkers
from tokenbus_common.protocol.request import ReasoningEffort
from tokenbus_common.text.reasoning import HARMONY_REASONING, REASONING_MARKERS
from tokenbus_tokenizer.chat.call_format import declared_markers
from tokenbus_tokenizer.chat.probe import ANSWER, THOUGHT, TOOL, USER, Probe, message

# Where a prompt leaves the model: free to open a reasoning block, inside one, or past it.
ThinkingState = Literal["possible", "begun", "over"]
_REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")  # of a message
_EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)


def thinking_switch(is_on: bool) -> Json:
    """Most templates read `enable_thinking`. DeepSeek's and Granite's read `thinking`."""
    return {"enable_thinking": is_on, "thinking": is_on}


def with_thinking_block(thought: str, content: str) -> list[Json]:
    """The content of a message for Mistral's templates, which read the reasoning from a part of it."""
    return [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]


@dataclass(frozen=True)
class Thinking:
    markers: ReasoningMarkers | None
    # The template takes an earlier message's reasoning from this field, or from a part of the content, or not at all.
    history_field: str | None
    takes_thinking_block: bool
    has_switch: bool
    efforts: tuple[ReasoningEffort, ...]  # that the template accepts

    @classmethod
    def find(cls, probe: Probe) -> "Thinking":
        with_field = {name: _render_with_field(probe, name) for name in _REASONING_FIELDS}
        with_block = probe.render([USER, message("assistant", with_thinking_block(THOUGHT, ANSWER)), USER])
        prompt_on = probe.render([USER], **thinking_switch(True))
        prompt_off = probe.render([USER], **thinking_switch(False))
        markers = _find_markers(probe, "".join(with_field.values()) + with_block + prompt_on + prompt_off)

        history_field = next((name for name, prompts in with_field.items() if THOUGHT in prompts), None)
        takes_block = not history_field and markers is not None and markers.opener + THOUGHT in with_block
        efforts = tuple(effort for effort in _EFFORTS if probe.render([USER], reasoning_effort=effort))
        if markers == HARMONY_REASONING:  # Its template takes any word, but the model knows only these.
            efforts = ("low", "medium", "high")
        return cls(markers, history_field, takes_block, has_switch=prompt_on != prompt_off, efforts=efforts)

    def template_kwargs(self, effort: ReasoningEffort) -> Json:
        """The template gets the nearest effort that it accepts."""
        kwargs = thinking_switch(effort != "none")
        usable = [each for each in self.efforts if each != "none" or effort == "none"]
        if usable:
            kwargs["reasoning_effort"] = min(
                usable, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort))
            )
        return kwargs

    def state(self, prompt: str, continued_text: str | None) -> ThinkingState:
        """`continued_text` is the final message, if the reply continues it."""
        if not self.markers:
            return "over"
        if continued_text is not None:
            is_open = continued_text.rfind(self.markers.opener) > continued_text.rfind(self.markers.closer)
            return "begun" if is_open else "over"
        tail = prompt.rstrip()
        if tail.endswith(self.markers.opener):
            return "begun"
        closed_block = self.markers.closer + self.markers.after_closer
        if self.markers.after_closer:  # Such a closer ends every message, so only an empty block shows anything.
            closed_block = self.markers.opener + closed_block
        return "over" if tail.endswith(closed_block) else "possible"

    def text_that_ends_it(self, prompt: str) -> str:
        """What a prompt needs at its end for the reply to have no reasoning."""
        state = self.state(prompt, None)
        if not self.markers or state == "over" or (state == "possible" and self.has_switch):
            return ""
        if state == "possible":
            return self.markers.opener + self.markers.closer + self.markers.after_closer
        if prompt.endswith("\n"):  # The templates that put the opener on a line write an empty block like this.
            return f"\n{self.markers.closer}\n\n"
        return self.markers.closer + self.markers.after_closer


def _render_with_field(probe: Probe, field_name: str) -> str:
    """Most templates show reasoning only beside a call, or only in the last message."""
    reasoning: Json = {field_name: THOUGHT}
    beside_call = probe.render([USER, *probe.tool_turn(**reasoning)], [TOOL])
    return beside_call + probe.render([USER, message("assistant", ANSWER, **reasoning)], add_generation_prompt=False)


def _find_markers(probe: Probe, prompts: str) -> ReasoningMarkers | None:
    """Markers that the template writes, or by which it cuts the reasoning out of an earlier message."""
    for markers in REASONING_MARKERS:
        if markers.opener in prompts:
            return markers
        earlier = message("assistant", markers.opener + THOUGHT + markers.closer + ANSWER)
        prompt = probe.render([USER, earlier, USER, message("assistant", "Probe."), USER])
        if ANSWER in prompt and THOUGHT not in prompt:
            return markers
    for field_name in _REASONING_FIELDS:
        openers = declared_markers(probe.tokenizer, field_name, "open")
        closers = declared_markers(probe.tokenizer, field_name, "close")
        if openers and closers and openers[0].strip() and closers[0].strip():
            return ReasoningMarkers(opener=openers[0].strip(), closer=closers[0].strip())
    return None
