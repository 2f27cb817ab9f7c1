"""Frames, masking and the thinning of progress bars give one result wherever a stream of bytes is cut."""

import io
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podlaunch_payload.agent.joblog import BarThinner
from podlaunch_payload.agent.masking import Masker
from podlaunch_payload.helper.frames import Frame, FrameReader, Kind


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges) if end > start]


cuts = st.lists(st.integers(0, 999), max_size=12)


@given(st.lists(st.tuples(st.text(max_size=20), st.binary(max_size=40))), cuts)
def test_frames_survive_noise_between_them_and_any_split(messages, cuts):
    frames = [Frame(Kind.DATA, call, body) for call, (_, body) in enumerate(messages)]
    wire = b"".join(noise.encode() + frame.encode() for (noise, _), frame in zip(messages, frames, strict=True))
    incoming = iter(pieces(wire, cuts))
    reader = FrameReader(lambda _: next(incoming, b""))
    assert [reader.read() for _ in frames] == frames


def test_noise_inside_a_frame_is_an_error_and_never_data():
    wire = Frame(Kind.DATA, 1, b"0123456789").encode()
    with pytest.raises(ConnectionError, match="something else"):
        FrameReader(io.BytesIO(wire[:-4] + b"noise" + wire[-4:]).read).read()


@given(st.lists(st.text("abc", min_size=2, max_size=6), min_size=1, max_size=3), st.text("abc \n", max_size=60), cuts)
def test_masking_a_stream_equals_masking_it_whole(secrets, text, cuts):
    masker = Masker(secrets)
    masked = b"".join(map(masker.feed, pieces(text.encode(), cuts))) + masker.flush()
    assert masked.decode() == Masker(secrets).mask(text)
    assert not any(secret.encode() in masked for secret in secrets)


@given(st.lists(st.text("ab ", max_size=8)), st.sampled_from(["\n", "\r\n"]), cuts)
def test_thinning_leaves_ordinary_lines_alone(lines, ending, cuts):
    thinner = BarThinner()
    thinned = b"".join(map(thinner.feed, pieces("".join(line + ending for line in lines).encode(), cuts)))
    assert thinned.decode().splitlines() == lines
