"""The steps that change logits ahead of sampling, in their order."""

from tokenbus_common.settings import SharedSettings
from tokenbus_worker.logits import bias, grammar, penalties
from tokenbus_worker.logits.interface import LogitsStep
from tokenbus_worker.logits.watermark import watermark


def logits_steps(settings: SharedSettings) -> list[LogitsStep]:
    marking = watermark(settings.watermark_gamma, settings.watermark_delta)
    return [bias.LOGIT_BIAS, penalties.PENALTIES, marking, bias.MIN_TOKENS, grammar.GRAMMAR]
