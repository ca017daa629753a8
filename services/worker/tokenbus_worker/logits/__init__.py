"""The steps that change logits ahead of sampling, in their order."""

from tokenbus_worker.logits import bias, grammar, penalties

LOGITS_STEPS = [bias.LOGIT_BIAS, penalties.PENALTIES, bias.MIN_TOKENS, grammar.GRAMMAR]
