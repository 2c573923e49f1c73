import random
import shutil

from shear_lmeval.generation.journal import Journal

VALUES = {f"key{i}": b'{"tokens": [%d, 2]}' % i for i in range(5)}


def written(folder):
    journal = Journal(folder)
    for key, value in VALUES.items():
        journal[key] = value
    [path] = folder.iterdir()
    return journal, path


def read(folder):
    journal = Journal(folder)
    return {key: value for key in VALUES if (value := journal.get(key)) is not None}


def test_a_write_torn_anywhere_costs_only_its_record_and_the_writer_can_go_on(tmp_path):
    journal, path = written(tmp_path)
    whole = path.read_bytes()
    size = len(whole) // len(VALUES)
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        journal["later"] = b"1"
        assert read(tmp_path) == dict(list(VALUES.items())[: length // size])
        assert Journal(tmp_path).get("later") == b"1"


def test_a_damaged_byte_never_gives_a_wrong_value(tmp_path):
    _, path = written(tmp_path)
    whole, rng = path.read_bytes(), random.Random(0)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ rng.randrange(1, 256)]) + whole[at + 1 :])
        assert read(tmp_path).items() < VALUES.items()
        assert len(read(tmp_path)) >= len(VALUES) - 2  # a line break stands between two


def test_writers_share_a_folder_that_may_be_cleared_under_them(tmp_path):
    first, second = Journal(tmp_path / "a"), Journal(tmp_path / "a")
    first["key0"], second["key1"], second["key0"] = b"0", b"1", b"late"
    assert read(tmp_path / "a") == {"key0": b"0", "key1": b"1"}
    reader = Journal(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert reader.get("key0") is None
    first["key2"] = b"2"
    assert read(tmp_path / "a") == {"key2": b"2"}
