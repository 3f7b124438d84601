import json
import logging
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.errors import RotaError
from rota.service import logs
from rota.service.settings import load_settings

TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJzdW4iOiJhZGEifQ.c2lnbmF0dXJl"


def line(message, *arguments, form="text", secrets=(), error=None, **extra):
    record = logging.getLogger().makeRecord(
        "rota_submit.service", logging.INFO, "", 0, message, arguments, error, extra=extra
    )
    return logs.Formatter("submit", form, secrets).format(record)


def fields(*arguments, **options):
    return json.loads(line(*arguments, form="json", **options))


def test_a_record_carries_its_ids():
    with logs.about(request="r-1"):
        found, text = fields("took %s", "it", job=7), line("took it", job=7)
    expected = {"level": "info", "service": "submit", "request": "r-1", "job": 7}
    assert found.items() >= (expected | {"message": "took it"}).items()
    assert text.endswith("] request=r-1 job=7: took it")
    assert not {"request", "job"} & fields("later").keys()


def test_an_error_keeps_the_ids_of_where_it_arose():
    try:
        with logs.about(request="r-1"), logs.about(job=7):
            raise KeyError("lost")
    except KeyError:
        found = fields("failed", error=sys.exc_info())
    assert (found["request"], found["job"]) == ("r-1", 7)
    assert found["stack"].endswith("KeyError: 'lost'")


@given(st.text(st.characters(exclude_characters="@") | st.sampled_from('\n\r\x1b\udc80\u202e%"')))
def test_a_users_text_stays_text(text):
    assert line("name %s", text, request=text).isprintable()
    assert line("name %s", text, form="json", request=text).isprintable()
    assert fields("name %s", text)["message"] == f"name {text}"


def test_a_request_id_cannot_pass_for_another_tag():
    assert line("done", request="x job=1").endswith('] request="x job=1": done')


def test_no_line_of_a_stack_can_pass_for_a_record():
    _, *rest = line("failed", stack="one\ntwo\rthree\n").split("\n")
    assert rest == ["    | one", "    | two", "    | three"]


def test_a_record_is_bounded():
    assert len(line("%s", "x" * 10**6, request="y" * 10**6)) < 9000


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize(
    ("quoted", "shown"),
    [
        ("AUTH s3cret.p(ss failed", "AUTH *** failed"),
        (f"bad header: Bearer {TOKEN}", "bad header: Bearer ***"),
        ("at postgresql://rota:p@ss@db/rota", "at postgresql://***@db/rota"),
        ("ada@example.org may use rota", "ada@example.org may use rota"),
    ],
)
def test_secrets_are_hidden(form, quoted, shown):
    written = line("%s", quoted, form=form, secrets=["s3cret.p(ss", "rota", ""], stack=quoted)
    assert written.count(shown) == 2


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("DATABASE_URL", "postgresql://u:hun@ter2@db/x", "postgresql://u:a/b%40@db/x?user=a@b"),
        ("REDIS_URL", "redis://:hun/ter2@db:1", "redis://:a@b@[::1]:1/0"),
        ("NATS_URLS", "nats://a:1,nats://u:hun#ter2@b:1", "nats://u:a%2Fb@b:1"),
        ("ALERTMANAGER_URLS", "http://u:hun?ter2@b", "http://b:9093/team@site"),
    ],
)
def test_a_password_that_would_be_logged_as_an_address_is_refused(name, bad, good):
    environ = {"ROTA_CONFIG": "/dev/null"}
    load_settings(environ | {f"ROTA_{name}": good})
    with pytest.raises(RotaError, match="%40") as refusal:
        load_settings(environ | {f"ROTA_{name}": bad})
    assert not any(part in refusal.value.message for part in ("hun", "ter2"))
