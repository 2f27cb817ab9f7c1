"""Secrets are masked however a program escapes them, and wherever the stream is cut."""

import json
import re
import urllib.parse

import pytest
import requests.utils
from hypothesis import given, settings
from hypothesis import strategies as st

from podlaunch_payload.agent.masking import Masker


def with_other_case(pattern, change):
    return lambda text: re.sub(pattern, lambda found: change(found[0]), text)


ENCODERS = {
    "as it is": lambda text: text,
    "quote": urllib.parse.quote,
    "quote, with slashes": lambda text: urllib.parse.quote(text, safe=""),
    "urlencode": lambda text: urllib.parse.urlencode({"": text})[1:],
    "requests' URL": requests.utils.requote_uri,
    "encodeURIComponent": lambda text: urllib.parse.quote(text, safe="!*'()"),
    "Java's URLEncoder": lambda text: urllib.parse.quote_plus(text, safe="*").replace("~", "%7E"),
    "lower-case hex": lambda text: with_other_case("%..", str.lower)(urllib.parse.quote(text)),
    "a URL in a URL": lambda text: urllib.parse.quote_plus(urllib.parse.quote_plus(text)),
    "JSON": lambda text: json.dumps(text)[1:-1],
    "JSON in UTF-8": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "PHP's JSON": lambda text: json.dumps(text)[1:-1].replace("/", r"\/"),
    "Go's JSON": lambda text: with_other_case("[<>&]", lambda each: rf"\u{ord(each):04x}")(json.dumps(text)[1:-1]),
    ".NET's JSON": lambda text: json.dumps(text)[1:-1].replace("+", r"\u002B"),
    "JSON in JSON": lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    "JSON in a URL": lambda text: urllib.parse.quote(json.dumps(text)[1:-1]),
    "repr": lambda text: repr(text)[1:-1],
    "repr of bytes": lambda text: repr(text.encode())[2:-1],
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_secret_is_masked_in_each_encoding(encoder):
    secret = "wJal/rXU+tn FE=M&I<~*!'\"\\é😀key"
    assert Masker([secret]).mask(f"GET ?key={ENCODERS[encoder](secret)} failed") == "GET ?key=*** failed"


@settings(max_examples=100)
@given(
    middle=st.text("a/+ %=&\\\"'é😀\t", max_size=8),
    encoder=st.sampled_from(sorted(ENCODERS.keys() - {"requests' URL"})),  # which also decodes
    size=st.integers(1, 9),
)
def test_a_secret_is_masked_wherever_the_stream_is_cut(middle, encoder, size):
    masker = Masker([secret := f"k{middle}y"])
    data = f"a {ENCODERS[encoder](secret)} b\n".encode()
    assert b"".join(masker.feed(data[start : start + size]) for start in range(0, len(data), size)) == b"a *** b\n"


def test_text_that_only_begins_like_a_secret_is_shown():
    masker = Masker(["key/one"])
    assert masker.feed(b"50% key%2") == b"50% "
    assert masker.feed(b"Ftwo\n") == b"key%2Ftwo\n"


def test_a_secret_is_in_no_file_of_the_run(launch):
    launch.job(
        "import urllib.parse\nsecret = os.environ['TOKEN']\nprint(urllib.parse.quote(secret))\n"
        "raise OSError('https://example.invalid/?' + urllib.parse.urlencode({'key': secret}))",
        secrets=["TOKEN"],
    )
    done = launch("run", env={"TOKEN": "made/up+ s3cret"}, expect=1)
    kept = [path for folder in (launch.results(), launch.home / "runs") for path in folder.rglob("*") if path.is_file()]
    assert {"worker-0.log", "progress.json", "report.html"} <= {path.name for path in kept}
    assert [path for path in kept if b"s3cret" in path.read_bytes()] == []
    assert "?key=***" in done.stderr and "s3cret" not in done.stdout + done.stderr


def test_a_secret_is_masked_in_its_common_spellings():
    secret = 'first-line/"quoted"\nsecond-line'
    shown = Masker([secret]).mask(f"{secret!r} {json.dumps(secret)} second-line")
    assert shown == "'***' \"***\" ***"
