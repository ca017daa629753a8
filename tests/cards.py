"""A model card and a welcome for tests that need no model."""

from tokenbus_common.messages import Welcome
from tokenbus_common.model_files import ModelCard
from tokenbus_common.settings import SharedSettings

CARD = ModelCard(
    name="fake",
    source="fake",
    commit=None,
    fingerprint="0",
    weights="0",
    random_weights=False,
    vocabulary=256,
    end_tokens=[0],
    max_input_tokens=199,
    max_total_tokens=200,
)
WELCOME = Welcome(model=CARD, settings=SharedSettings())
