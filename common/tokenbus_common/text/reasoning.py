"""The ways in which models mark their reasoning."""

from tokenbus_common.protocol.records import ReasoningMarkers
from tokenbus_common.text.tool_formats import harmony

HARMONY_REASONING = ReasoningMarkers(
    opener=f"{harmony.CHANNEL}analysis{harmony.MESSAGE}",
    closer=harmony.END,
    after_closer=harmony.NEXT_MESSAGE,
    before_answer=f"{harmony.CHANNEL}final{harmony.MESSAGE}",
)
REASONING_MARKERS = (
    ReasoningMarkers(opener="<think>", closer="</think>"),
    ReasoningMarkers(opener="[THINK]", closer="[/THINK]"),  # Mistral
    ReasoningMarkers(opener="<|channel>thought", closer="<channel|>"),  # Gemma 4
    ReasoningMarkers(opener="<seed:think>", closer="</seed:think>"),
    HARMONY_REASONING,
)
