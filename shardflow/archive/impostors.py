"""Files that are not what their names say."""

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_CAUSE = "this is a Git LFS pointer, and not the data; fetch the data with `git lfs pull`"


def other_content(head: bytes) -> str | None:
    """What a file that starts so is, where an archive or a binary table was expected."""
    if head.startswith(LFS_POINTER):
        return LFS_CAUSE
    if head.startswith(b"PK\3\4"):
        return "this is a ZIP file; unpack it first"
    if head.lstrip()[:1] in (b"<", b"{"):
        return "it looks like an HTML, XML or JSON error page"
    return None
