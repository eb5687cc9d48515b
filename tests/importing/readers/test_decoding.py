import pytest
from store.contents import edges_by_id

from halograph import HalographError
from halograph.importing.options import ImportOptions
from halograph.importing.readers import unpacking
from halograph.tasks.predict.graphs import edge_options

POLISH = [("Białystok", "Częstochowa"), ("Świętochłowice", "Elbląg"), ("Żyrardów", "Wałbrzych")]
RUSSIAN = [("Новгород", "Владимир"), ("Смоленск", "Ярославль")]
GERMAN = [("München", "Köln"), ("Düsseldorf", "Gießen")]


def written(edges, encoding):
    return "".join(f"{a},{b}\r\n" for a, b in [("src", "dst"), *edges]).encode(encoding)


@pytest.mark.parametrize(
    ("edges", "encoding"),
    [
        *((POLISH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        (POLISH, "cp1250"),
        (RUSSIAN, "cp1251"),
        (GERMAN, "cp1252"),
        ([("José", "Muñoz")], "cp1252"),
        ([("Søren", "Hélène"), ("Zoë", "Núñez")], "cp1252"),
        ([("£5", "£7")], "cp1252"),
        ([("東京", "大阪"), ("名古屋", "横浜")], "cp932"),
    ],
)
def test_ids_come_back_as_written(load, edges, encoding):
    assert edges_by_id(load(written(edges, encoding))) == edges


def test_the_first_accent_may_come_late(load, monkeypatch):
    monkeypatch.setattr(unpacking, "BLOCK_BYTES", 64)
    edges = [("a", "b")] * 100 + GERMAN
    assert edges_by_id(load(written(edges, "cp1252"))) == edges


def test_a_named_encoding_overrules_and_is_remembered(load):
    nodes = "id\n" + "\n".join(sum(RUSSIAN, ()))
    graph = load(written(RUSSIAN, "koi8-r"), nodes.encode("koi8-r"), encoding="koi8-r")
    assert edges_by_id(graph) == RUSSIAN
    assert edge_options(ImportOptions(), graph._store.origin).encoding == "koi8-r"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (written([("Київ", "b")], "cp1251"), None, r"may say .* or .*--encoding"),
        (written(GERMAN, "utf-8") + b"\xeb,b\n", None, "is UTF-8 but for lines like"),
        (written(GERMAN, "cp1252"), "utf-8", "is not all utf-8, near .*--encoding"),
        (b"1,2\n", "klingon", "--encoding 'klingon' is unknown"),
        (b"1,2\n", "hex", "--encoding 'hex' is unknown"),
        (bytes(range(256)), None, "neither text"),
    ],
)
def test_what_might_be_garbled_is_refused(load, content, encoding, message):
    with pytest.raises(HalographError, match=message):
        load(content, encoding=encoding)
