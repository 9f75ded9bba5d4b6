"""Sealed thinking: who can open it, and what it shows."""

import base64

import pytest

from middleware.apis.seal import NO_SEAL, Seal, cipher_for

OLD, NEW = cipher_for(b"the old secret"), cipher_for(b"the new secret")
ALICE = Seal([OLD], "alice")
THOUGHT = "The password is 鹦鹉🦜.\n"
SEALED = "tp017goRZICFNJKnndcVUUTNKF5yoTuKoUCA9ONz69vEGm5rIUDQaXIJh9aqdAg="


def test_what_this_release_sealed_can_be_opened():
    """Clients keep sealed thinking in their saved conversations, so this sample must never be changed."""
    assert ALICE.decrypt(SEALED) == THOUGHT


def test_the_same_thinking_is_sealed_alike_every_time():
    assert ALICE.encrypt(THOUGHT) == Seal([cipher_for(b"the old secret")], "alice").encrypt(THOUGHT)


def test_sealed_thinking_is_base64_that_shows_none_of_the_text():
    data = base64.b64decode(ALICE.encrypt(THOUGHT * 20), validate=True)
    plain, pieces = THOUGHT.encode(), [data[at : at + 4] for at in range(len(data) - 3)]
    assert not any(piece in plain for piece in pieces)
    assert len(set(pieces)) == len(pieces), "repeated text does not show as repeated bytes"


@pytest.mark.parametrize("other", [Seal([OLD], "bob"), Seal([NEW], "alice"), NO_SEAL])
def test_no_other_caller_or_secret_opens_it(other):
    assert other.decrypt(SEALED) is None


@pytest.mark.parametrize("foreign", [None, "", "gAAAAABo", "EqQBCkYIBRgC", "tp01", "tp01AAAA", "tp01é", "tp01\ud800"])
def test_a_foreign_text_is_ignored(foreign):
    assert ALICE.decrypt(foreign) is None


def test_any_change_makes_it_worthless():
    data = base64.b64decode(SEALED)
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    changed = [*flipped, *(data[:at] for at in range(len(data))), data + b"!"]
    assert {ALICE.decrypt(base64.b64encode(each).decode()) for each in changed} == {None}


def test_after_a_rotation_the_new_secret_seals_and_both_open():
    rotated = Seal([NEW, OLD], "alice")
    assert rotated.decrypt(SEALED) == THOUGHT
    assert (Seal([NEW], "alice").decrypt(rotated.encrypt("Later.")), ALICE.decrypt(rotated.encrypt("Later."))) == (
        "Later.",
        None,
    )
