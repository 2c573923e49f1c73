import pytest

from shear_lmeval.editing.artifact import built_folder
from shear_lmeval.harness.model import ShearLM
from tests import tiny


@pytest.fixture
def shear(talker_folder):
    """Makes the model for the tiny checkpoint, which has an artifact. It generates afresh unless told."""
    tiny.artifact(talker_folder, edit_size=0.5).save(built_folder(talker_folder))
    return lambda **arguments: ShearLM(**{"pretrained": talker_folder, "resume": False} | arguments)
