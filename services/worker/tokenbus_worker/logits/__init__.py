"""The steps that change logits ahead of sampling, in their order."""

from tokenbus_common.settings import SharedSettings
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.logits import bias, penalties
from tokenbus_worker.logits.grammar import grammar
from tokenbus_worker.logits.interface import LogitsStep
from tokenbus_worker.logits.watermark import watermark


def logits_steps(settings: SharedSettings, backend: Backend) -> list[LogitsStep]:
    marking = watermark(settings.watermark_gamma, settings.watermark_delta)
    return [bias.LOGIT_BIAS, penalties.PENALTIES, marking, bias.MIN_TOKENS, grammar(backend)]
