import inspect
import json
from pathlib import Path

import pytest

from jaximpute.errors import SavedModelError
from jaximpute.saving import migrations, tags
from jaximpute.saving.migrations import Record
from jaximpute.saving.serialization import get_field_names

FIELDS_PATH = Path(__file__).parent.parent / "fixtures" / "fields.json"


def list_saved_fields(tag):
    cls = tags.resolve_tag(tag)
    if hasattr(cls, "get_params"):
        return sorted(inspect.signature(cls).parameters)
    return sorted(get_field_names(cls))


@pytest.fixture
def toy_steps(monkeypatch):
    steps = [lambda fields: {"b": fields["a"] + 1}, lambda fields: {"c": fields["b"] * 10}]
    monkeypatch.setitem(migrations.STEPS, "toy", steps)


def test_fields_of_each_class_match_those_recorded_for_its_version():
    """After adding a step to `STEPS`, add the new version to fields.json. Change no older line."""
    recorded_fields = json.loads(FIELDS_PATH.read_text())

    for tag in tags.CLASSES:
        key = f"{tag} {migrations.get_current_version(tag)}"
        assert list_saved_fields(tag) == recorded_fields.get(key), key


def test_steps_are_defined_only_for_built_in_tags():
    assert migrations.STEPS.keys() <= tags.CLASSES.keys()


@pytest.mark.usefixtures("toy_steps")
@pytest.mark.parametrize(("version", "fields"), [(1, {"a": 1}), (2, {"b": 2}), (3, {"c": 20})])
def test_upgrade_record_applies_the_steps_after_the_saved_version(version, fields):
    upgraded = migrations.upgrade_record(Record("toy", version, fields))

    assert upgraded == Record("toy", 3, {"c": 20})


@pytest.mark.usefixtures("toy_steps")
def test_upgrade_record_rejects_a_newer_version():
    with pytest.raises(SavedModelError, match="'toy' has the newer version 4"):
        migrations.upgrade_record(Record("toy", 4, {}))
