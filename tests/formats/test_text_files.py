import gzip

import pytest

from minidl.errors import UserError
from minidl.formats.text_files import detect_encoding, read_text_blocks


def read_text(path, **options):
    return "".join(read_text_blocks(str(path), detect_encoding(str(path), **options)))


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ("Zürich", "Besançon")),
        ("cp1252", ("España", "São Paulo", "Genève")),
        ("cp1252", ("£5 each",)),
        ("cp1250", ("Łódź", "Kraków", "Gdańsk")),
        ("cp1254", ("İstanbul", "Muğla", "Eskişehir", "Çorum")),
        ("cp1251", ("Москва", "Казань")),
        ("cp932", ("東京", "大阪")),
        ("gbk", ("北京", "上海")),
        ("cp949", ("서울", "부산")),
        ("utf-8", ("A", "Å", "Ä", "Ö")),
        ("utf-8", ("£5 each", "→")),
        ("utf-8", ("👨\u200d🔬 ✅", "北京")),
        ("utf-8-sig", ("Москва", "a")),
        ("utf-16", ("上海", "Zürich")),
        ("utf-16-le", ("Bonn",)),
    ],
)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_common_encodings_are_detected(tmp_path, diagnostics, encoding, words, compress):
    text = "size,town\n" + "".join(f"{index / 4},{words[index % len(words)]}\n" for index in range(30))
    (tmp_path / "t.csv").write_bytes(compress(text.replace("\n", "\r\n").encode(encoding)))
    assert read_text(tmp_path / "t.csv") == text
    assert len(diagnostics) == (0 if encoding.startswith("utf") else 1)


@pytest.mark.parametrize("town", ["São Paulo", "Köln", "Århus", "Besançon"])
def test_one_western_word_is_enough(tmp_path, town):
    (tmp_path / "t.csv").write_text(f"town,size\n{town},3\n", "cp1252")
    assert town in read_text(tmp_path / "t.csv")


@pytest.mark.parametrize("encoding", ["cp1250", "utf-8", "utf-16"])
def test_legacy_encoding_applies_only_to_files_that_are_not_unicode(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("Plzeň\n", encoding)
    assert read_text(tmp_path / "t.csv", legacy_encoding="cp1250") == "Plzeň\n"


def test_late_non_ascii_byte_is_detected_or_located(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("size,town\n" + "1.5,Bonn\n" * 200_000 + "2,Zürich\n", "cp1252")
    assert read_text(path).endswith("Zürich\n")
    with pytest.raises(UserError, match=r"t\.csv:200002 is not utf-8 text"):
        list(read_text_blocks(str(path), "utf-8"))
