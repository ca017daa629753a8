"""How a job becomes a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenbus_cli.bench.load import Job

Prompts = Literal["tokens", "text", "chat"]

# Each is one token in the usual vocabularies, so a text is about as long as the ids that it stands for.
WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work government number night point home water room mother
area money story fact month lot right study book eye job word business issue side kind head house service friend father
power hour game line end member law car city name president team minute idea body back parent face level office door
health person art war history party result change morning reason research girl moment air teacher force education
""".split()  # noqa: SIM905
CHAT_ENDING = "\n\nWrite a very long story."  # else a model that may stop would only ask what the words mean


@dataclass(frozen=True)
class Wording:
    """The prompt and the fields of a job's request."""

    prompts: Prompts = "tokens"
    allow_eos: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)  # further request fields; None takes a field out

    def prompt(self, job: Job) -> list[int] | str | list[dict[str, str]]:
        if self.prompts == "tokens":
            return job.prompt
        text = " ".join([WORDS[token % len(WORDS)] for token in job.prompt])
        return text if self.prompts == "text" else [{"role": "user", "content": text + CHAT_ENDING}]

    def sampling(self, job: Job, **defaults: Any) -> dict[str, Any]:
        fields = {"max_tokens": job.length, "temperature": 0, "ignore_eos": None if self.allow_eos else True}
        fields = {**fields, **defaults, **self.fields}
        return {name: value for name, value in fields.items() if value is not None}
