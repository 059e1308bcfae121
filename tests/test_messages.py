import pickle

from nas.messages import Message, WarningRecord

MESSAGE = Message("unread_columns", "Some columns were not read.", "patient_name", subject="organ")


def test_string_form_omits_private_details():
    assert "patient_name" not in f"{MESSAGE} {MESSAGE!r} {[MESSAGE]}"


def test_format_with_details_appends_them():
    assert MESSAGE.format_with_details() == "Some columns were not read: patient_name"


def test_drop_details_keeps_other_fields():
    assert MESSAGE.drop_details() == Message("unread_columns", "Some columns were not read.", subject="organ")


def test_message_survives_json_and_pickle():
    record = WarningRecord(warnings=[MESSAGE])
    assert WarningRecord.model_validate_json(record.model_dump_json()).warnings == (MESSAGE,)
    assert pickle.loads(pickle.dumps(MESSAGE)) == MESSAGE


def test_stored_notes_are_plain_text():
    assert WarningRecord(warnings=[MESSAGE]).model_dump(mode="json")["notes"] == [MESSAGE.format_with_details()]
