"""Files are taken apart and put together here from the documented format alone."""

import gzip
import io
import re
import struct
import tracemalloc
import zlib

import ormsgpack
import pytest

from redis_saver import CorruptThreadError, RedisSaver, export_threads, scan_export
from tests.transfer.helpers import fill, ids, talk

HEADER = b"\x89redis-saver\r\n\x1a\n\0\0\0\1"


def frames_of(data):
    position, frames = len(HEADER), []
    while position < len(data):
        kind, length = struct.unpack_from(">cQ", data, position)
        frames.append((position, kind, data[position + 17 : position + 17 + length]))
        position += 17 + length
    return frames


def head(kind, length, checksum):
    start = struct.pack(">cQI", kind, length, checksum)
    return start + struct.pack(">I", zlib.crc32(start))


def file_of(frames):
    data, checksum = HEADER, 0
    for _, kind, body in frames:
        checksum = zlib.crc32(body, 0 if kind in b"TZ" else checksum)
        data += head(kind, len(body), checksum) + body
    return data


def refusal(data):
    with pytest.raises(CorruptThreadError) as caught:
        list(scan_export(io.BytesIO(data)))
    return caught.value


@pytest.fixture(scope="module")
def data(server):
    """A small thread, then one of several pages."""
    with RedisSaver(server.url, prefix="damaged-files") as saver:
        talk(saver, "small")
        fill(saver, "large")
        export_threads(saver, file := io.BytesIO(), ["small", "large"])
    return file.getvalue()


def test_the_format_is_as_documented(data):
    frames = frames_of(data)
    assert re.fullmatch(b"TPETPP+EZ", b"".join(kind for _, kind, _ in frames))
    assert file_of(frames) == data


def test_any_cut_or_flipped_bit_is_located(data):
    starts = [start for start, _, _ in frames_of(data)]
    for start in starts:
        for at in range(start, start + 18):
            assert f"cut short at byte {at}." in str(refusal(data[:at]))
            flipped = data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]
            assert f"damaged at byte {start} " in str(refusal(flipped))
    for at in range(len(HEADER)):
        refusal(data[:at])


def test_missing_and_extra_parts_are_noticed(data):
    at = [start for start, _, _ in frames_of(data)]
    assert "1 of 2 threads" in str(refusal(data[: at[0]] + data[at[3] :]))
    assert refusal(data[: at[4]] + data[at[5] :]).thread_id == "large"
    assert "out of place" in str(refusal(data[: at[2]] + data[at[3] :]))
    assert f"byte {len(data)} (more data" in str(refusal(data + data))


@pytest.mark.parametrize(
    "content", [[], {}, {"fields": [b"odd"], "members": []}, {"fields": [], "members": [1]}]
)
@pytest.mark.parametrize("position", [0, 1])
def test_a_malformed_frame_is_refused(data, content, position):
    frames = frames_of(data)
    frames[position] = (*frames[position][:2], ormsgpack.packb(content))
    assert f"damaged at byte {frames[position][0]} " in str(refusal(file_of(frames)))


def test_a_huge_length_is_not_allocated(tmp_path):
    (path := tmp_path / "file").write_bytes(HEADER + head(b"T", 2**60, 0) + b"rest")
    tracemalloc.start()
    try:
        with pytest.raises(CorruptThreadError, match="cut short"):
            list(scan_export(path))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_other_files_are_named_for_what_they_are(data):
    assert "empty" in str(refusal(b""))
    assert "not a redis-saver export" in str(refusal(b'{"threads": []}'))
    assert "compressed" in str(refusal(gzip.compress(data)))
    assert "as binary" in str(refusal(data.replace(b"\n", b"\r\n")))
    assert "as binary" in str(refusal(data.decode("latin-1").encode("utf-16")))
    assert re.search("format 2.*Upgrade", str(refusal(data[:19] + b"\2" + data[20:])))


async def test_import_keeps_whole_threads_only(data, saver, api, leftovers):
    cut = frames_of(data)[5][0] + 30
    with pytest.raises(CorruptThreadError, match=f"'large'.* byte {cut}.*: 1, .* 'small'"):
        await api.import_threads(saver, io.BytesIO(data[:cut]))
    assert ids(saver) == ["small"] and not leftovers()


async def test_redis_checks_the_thread_before_replacing_one(data, saver, api, leftovers):
    talk(saver, "large")
    version, frames = saver.version("large"), frames_of(data)
    with pytest.raises(CorruptThreadError, match=f"not a whole thread.* byte {frames[3][0]} "):
        await api.import_threads(
            saver, io.BytesIO(file_of(frames[:4] + frames[5:])), overwrite=True
        )
    field = ormsgpack.packb({"fields": [b"format", b"2"], "members": []})
    newer = file_of([*frames[3:-2], (0, b"P", field), *frames[-2:]])
    with pytest.raises(CorruptThreadError, match=r"format 2.*Upgrade"):
        await api.import_threads(saver, io.BytesIO(newer), overwrite=True)
    assert saver.version("large") == version and not leftovers()
