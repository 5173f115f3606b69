import pytest

from jaximpute.errors import SavedModelError
from jaximpute.saving import tags


def test_get_tag_inverts_resolve_tag():
    """This fails if `CLASSES` names a module that only imports the class."""
    assert [tags.get_tag(tags.resolve_tag(tag)) for tag in tags.CLASSES] == list(tags.CLASSES)


def test_resolve_tag_rejects_an_unknown_tag():
    with pytest.raises(SavedModelError, match="'future-model'"):
        tags.resolve_tag("future-model")
