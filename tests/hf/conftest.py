import pytest

from tests.support import transformers_models as hf


@pytest.fixture
def folder(tmp_path):
    """It has a tiny model in `base`."""
    hf.tiny("tied").save_pretrained(tmp_path / "base")
    return tmp_path
