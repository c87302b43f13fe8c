"""The frames of an MP3 file, which has no header that says how long it is."""

# By the header's number: for MPEG-1, and for MPEG-2 and 2.5.
_KILOBITS = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
)
_RATES = (44100, 48000, 32000, 0)
_TAG_ENDS = 44  # a Xing tag lies within these bytes of the first frame


def _frame_size(header: bytes) -> int:
    """0 unless it starts a frame of layer III."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2 or header[1] & 0x18 == 8:
        return 0
    halvings = (2, 0, 1, 0)[header[1] >> 3 & 3]
    kilobits = _KILOBITS[bool(halvings)][header[2] >> 4]
    rate = _RATES[header[2] >> 2 & 3] >> halvings
    return kilobits and rate and (72_000 if halvings else 144_000) * kilobits // rate + (header[2] >> 1 & 1)


def _first_frame(data: bytes) -> int:
    """It follows the ID3 tag, if there is one."""
    has_tag = data.startswith(b"ID3")
    return 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0))) if has_tag else 0


def _edges(data: bytes) -> list[int]:
    edges = [_first_frame(data)]
    while size := _frame_size(data[edges[-1] : edges[-1] + 3]):
        edges.append(edges[-1] + size)
    return edges


def _xing_tag(data: bytes) -> bytes:
    """Its name, flags, and the counts of frames and bytes. Empty if there is none."""
    first = _first_frame(data)
    at = max(data.find(name, first, first + _TAG_ENDS) for name in (b"Xing", b"Info"))
    return data[at : at + 16] if at >= 0 else b""


def _is_mp3(data: bytes) -> bool:
    first = _first_frame(data)
    return bool(_frame_size(data[first : first + 3]))


def _stated_size(data: bytes) -> int | None:
    """The bytes of its frames, if the first one says."""
    tag = _xing_tag(data)
    return int.from_bytes(tag[12:], "big") if len(tag) == 16 and tag[7] & 3 == 3 else None


def is_cut(data: bytes) -> bool:
    """By the size in its first frame if it has one, and otherwise by its last frame."""
    if not _is_mp3(data):
        return False
    size = _stated_size(data)
    if size is not None and size > len(data):
        return True
    # Some writers count the ID3 tag in that size, so it cannot tell of a cut that is smaller than the tag.
    has_told = size is not None and size <= len(data) - _first_frame(data)
    return not has_told and _edges(data)[-1] > len(data)


def is_joined(data: bytes) -> bool:
    """Whether another file starts where its first frame says that it ends."""
    size = _stated_size(data) if _is_mp3(data) else None
    if size is None:
        return False
    rest = data[_first_frame(data) + size :]
    return _is_mp3(rest) and bool(_xing_tag(rest))


def with_length(data: bytes) -> bytes:
    """libsndfile guesses the length from the first frame. Where bit rates vary, a tag in front tells it the count."""
    if not _is_mp3(data) or _xing_tag(data):
        return data
    *starts, _ = _edges(data)
    if len({data[start + 2] >> 4 for start in starts}) == 1:
        return data
    _, version, rates, channels = data[starts[0] : starts[0] + 4]
    header = bytes([0xFF, version | 1, 0x90 | rates & 0x0C, channels])
    is_mono = channels >> 6 == 3
    side_info = (17 if is_mono else 32) if version & 8 else (9 if is_mono else 17)
    frame = header + bytes(side_info) + b"Xing\0\0\0\1" + len(starts).to_bytes(4, "big")
    return frame.ljust(_frame_size(header), b"\0") + data[starts[0] :]
