import pytest
from huggingface_hub import ModelCard, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from hptune.auto import base_models


@pytest.mark.slow
@pytest.mark.parametrize("model", base_models.listed(), ids=lambda model: model.name)
def test_a_candidate_has_the_permissive_licence_that_its_card_states(model):
    assert model.licence in ("Apache-2.0", "MIT")
    try:
        card = hf_hub_download(model.name, "README.md")
    except (EntryNotFoundError, HfHubHTTPError):
        pytest.skip("its card cannot be downloaded here")
    assert ModelCard.load(card).data.license == model.licence.lower()
