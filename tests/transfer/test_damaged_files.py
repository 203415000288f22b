"""Files are taken apart and put together here from the documented format alone."""

import bz2
import errno
import gzip
import io
import lzma
import os
import re
import struct
import tracemalloc
import zipfile
import zlib

import ormsgpack
import pytest
import zstandard

from redis_saver import CorruptThreadError, RedisSaver, export_threads, import_threads, scan_export
from tests.support.graphs import chain, config
from tests.transfer.helpers import fill, history, ids, talk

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


def cheap_refusal(path):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptThreadError) as caught:
            list(scan_export(path))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    return str(caught.value)


def test_a_huge_length_is_not_allocated(tmp_path):
    body = b"\x81\xa2id\xdb\xff\xff\xff\xffrest"
    (path := tmp_path / "file").write_bytes(HEADER + head(b"T", 2**60, 0) + body)
    assert "cut short" in cheap_refusal(path)


@pytest.mark.parametrize("position", [0, 1, 2], ids=["thread", "page", "end"])
@pytest.mark.parametrize("begins", ["with zeros", "as written", "with a longer value"])
def test_a_frame_that_declares_2_gib_is_refused_unread(data, tmp_path, position, begins):
    start, kind, body = frames_of(data)[position]
    body = {"with zeros": b"", "as written": body}.get(begins, b"\x81\xa1a\xc6\x80\0\0\0")
    (path := tmp_path / "file").write_bytes(data[:start] + head(kind, 2**31, 0) + body)
    os.truncate(path, 2**31 + len(data))
    assert f"byte {start} (a frame declares {2**31} bytes" in cheap_refusal(path)


def test_a_long_page_is_imported(blocking_saver):
    saver = blocking_saver
    chain(saver, lambda _: {"note": os.urandom(17 << 20)}).invoke({"note": "x" * 300}, config())
    before = history(saver)
    export_threads(saver, file := io.BytesIO())
    assert max(len(body) for _, _, body in frames_of(file.getvalue())) > 17 << 20
    saver.delete_thread("t")
    assert import_threads(saver, io.BytesIO(file.getvalue())) == 1
    assert history(saver) == before


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export", data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("pack", "unpacking"),
    [
        (gzip.compress, gzip.open),
        (bz2.compress, bz2.open),
        (lzma.compress, lzma.open),
        (zstandard.ZstdCompressor(write_checksum=True).compress, zstandard.open),
        (zipped, lambda file: zipfile.Path(file, "export").open("rb")),
    ],
    ids=["gzip", "bz2", "xz", "zstd", "zip"],
)
def test_damage_to_a_compressed_file_is_named(data, pack, unpacking):
    packed, causes = pack(data), set()
    assert list(scan_export(unpacking(io.BytesIO(packed)))) == ["small", "large"]
    # Damage to zstd's table of symbols can change single bytes of the header.
    named = r"at byte \d+|start is damaged|as if it were text|in export format"
    for at in range(40, len(packed) - 100, len(packed) // 40):
        damaged = (
            packed[:at] + bytes(byte ^ 0xFF for byte in packed[at : at + 8]) + packed[at + 8 :]
        )
        with pytest.raises(CorruptThreadError, match=named) as caught:
            list(scan_export(unpacking(io.BytesIO(damaged))))
        causes.add("cannot be unpacked" in str(caught.value))
    assert True in causes


def test_gzips_own_checksum_counts(data):
    packed = gzip.compress(data)
    with pytest.raises(CorruptThreadError, match="cannot be unpacked: CRC"):
        list(scan_export(gzip.GzipFile(fileobj=io.BytesIO(packed[:-8] + bytes(8)))))


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (OSError(errno.EIO, "Input/output error"), OSError, "Input/output"),
        (MemoryError(), CorruptThreadError, "too many for memory"),
    ],
)
def test_a_fault_of_the_machine_is_not_called_damage(data, fault, error, words):
    class Failing(io.BytesIO):
        def read(self, size):
            if size > 1000:
                raise fault
            return super().read(size)

    with pytest.raises(error, match=words):
        list(scan_export(Failing(data)))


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
    field = ormsgpack.packb({"fields": [b"format", b"3"], "members": []})
    newer = file_of([*frames[3:-2], (0, b"P", field), *frames[-2:]])
    with pytest.raises(CorruptThreadError, match=r"format 3.*Upgrade"):
        await api.import_threads(saver, io.BytesIO(newer), overwrite=True)
    assert saver.version("large") == version and not leftovers()
