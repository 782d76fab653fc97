"""What a file is, by its first bytes and its name, and what to say of one that we can't read."""

import codecs
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")

# The kinds that a library opens for us, by a pattern for their first bytes.
SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "lzma": rb"\x5d\x00\x00..(\xff{8}|.{5}\x00{3})\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    # The oldest tar has no mark, only a padded name and then numbers in octal.
    "tar": rb".{257}ustar(\x00| +\x00)|.{99}\x00[0-7 ]{6}[0-7 \x00]{50}",
    "parquet": rb"PAR1\x15",
    "arrow file": rb"ARROW1\x00",
    "arrow stream": rb"\xff\xff\xff\xff..\x00\x00",
}
COMPRESSIONS = ("gzip", "bz2", "xz", "lzma", "zstd", "lz4")
TABLES = ("parquet", "arrow file", "arrow stream")

AS_TEXT = "Save its text as a .txt file."
AS_TABLE = "Save its table as CSV."
AS_RECORDS = "Save its records as JSON Lines, CSV or parquet."
NOT_TOKENS = "Decode them with their tokenizer, and give the text."
TOKEN_SUFFIXES = (".bin", ".idx", ".ds", ".tokens")

# The kinds that we only name, with the cure.
UNREADABLE = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`.",
    rb"%PDF-\d\.\d *([\r\n%]|\d+ \d+ obj)": f"a PDF. {AS_TEXT}",
    rb"WARC/\d\.\d+\r?\n[\w-]+:": f"a web archive (WARC or WET). {AS_RECORDS}",
    rb"\{\\rtf\d": f"rich text (RTF). {AS_TEXT}",
    rb"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or as plain text.",
    rb"7z\xbc\xaf": "a 7-Zip archive. Unpack it, and name the folder.",
    rb"Rar!\x1a": "a RAR archive. Unpack it, and name the folder.",
    rb"\x1f\x9d": "a file of Unix compress. Unpack it with gunzip.",
    rb"\x02\x21\x4c\x18": "in LZ4's legacy format. Unpack it with `lz4 -d`.",
    rb"\x89LZO\x00|LZIP\x01|\xff\x06\x00\x00sNaPpY": "in lzop, lzip or Snappy. Unpack it first.",
    rb"\x93NUMPY": f"a NumPy array, perhaps of token ids. {NOT_TOKENS}",
    rb"\x80[\x02-\x05][\x95}\](ce]": f"a Python pickle, which can run code. {AS_RECORDS}",
    rb"SQLite format 3\x00": f"an SQLite database. {AS_RECORDS}",
    rb"\x89HDF": f"an HDF5 file. {AS_RECORDS}",
    rb"Obj\x01": f"an Avro file. {AS_RECORDS}",
    rb"ORC.{0,64}[\x00-\x08]": f"an ORC file. {AS_RECORDS}",
    rb"FEA1\x00": f"a Feather file of version 1. {AS_RECORDS}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,8}\x00": "a picture. Give a file of text.",
}
# Documents that are zip archives inside, by a pattern for the name of a member.
ZIPPED_DOCUMENTS = {
    r"xl/workbook\.\w+": f"an Excel workbook. {AS_TABLE}",
    r"word/document\.xml": f"a Word document. {AS_TEXT}",
    r"ppt/presentation\.xml": f"a PowerPoint presentation. {AS_TEXT}",
    r"META-INF/manifest\.xml": "an OpenDocument file. Save it as CSV or as plain text.",
    r"META-INF/container\.xml": f"an EPUB book. {AS_TEXT}",
    r"Index/Document\.iwa": "a Numbers or Pages document. Export it as CSV or as plain text.",
    r"[^/]+/data\.pkl": f"a PyTorch file, which is a pickle and can run code. {AS_RECORDS}",
}
BINARY = "binary, or UTF-16 without a mark. Give text, in UTF-8."
WEB_PAGE = "a web page, as a failed download or a link to a preview leaves. Fetch the file itself."

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def kind_of(start: bytes) -> str:
    """Returns a key of SIGNATURES, or else "text"."""
    # A tar file starts with a member's name, which could spell any other signature.
    for kind in ("tar", *SIGNATURES):
        if re.match(SIGNATURES[kind], start, re.DOTALL):
            return kind
    return "text"


def suffix_of(name: str) -> str:
    """Returns a name's suffix in lower case, looking past any that mark compression."""
    path = PurePosixPath(name.lower())
    while path.suffix in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix


def encoding_of(start: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    return "utf-8-sig"  # with its mark or without


def is_web_page(start: bytes) -> bool:
    return bool(re.match(rb"\s*<(!doctype html|html[\s>])", start, re.IGNORECASE))


def why_not_text(name: str, start: bytes) -> str | None:
    """Says what a file is and what to do about it, unless it is text."""
    for pattern, what in UNREADABLE.items():
        if re.match(pattern, start, re.DOTALL):
            return what
    if encoding_of(start) != "utf-8-sig" or not _is_binary(start):
        return None
    if suffix_of(name) in TOKEN_SUFFIXES:
        return f"binary, and seems to hold token ids. {NOT_TOKENS}"
    return BINARY


def zipped_document(names: Sequence[str]) -> str | None:
    """Says what document a zip archive with these members is, if it is one."""
    for pattern, what in ZIPPED_DOCUMENTS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return what
    return None


def _is_binary(start: bytes) -> bool:
    """Text in a code page isn't UTF-8 either, but it has no control characters."""
    if start.count(0) > max(2, len(start) / 5):
        return True
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return len(re.findall(rb"[\x00-\x08\x0e-\x19]", start)) > len(start) / 100
    return False
