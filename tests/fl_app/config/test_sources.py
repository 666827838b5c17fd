import pytest

from fl_app.config import load_config, read_settings
from fl_app.errors import ConfigError

CLEAN = 'seed = 3\n[task]\nname = "table"\nlabel = "a\xa0b"\n'


def read(tmp_path, text):
    (tmp_path / "run.toml").write_bytes(text.encode())
    return read_settings([str(tmp_path / "run.toml")])


@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace(" ", "\xa0")]
)
def test_a_file_as_people_save_it_gives_the_same_settings(tmp_path, text):
    assert read(tmp_path, text) == {"seed": 3, "task.name": "table", "task.label": "a\xa0b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "the file is empty"),
        ("seed = 1\ntask.name = “table”", r"line 2.*\\u201ctable"),
        ("seed = [1, 2]", "seed.*must be a number"),
        ('[task]\nlabel = "ill"', "digits, which would ignore it"),
    ],
)
def test_a_wrong_file_names_its_fault(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(read(tmp_path, text))


def test_a_path_means_what_lies_beside_the_file_if_anything_does(tmp_path):
    (tmp_path / "task.py").touch()
    (tmp_path / "ill").touch()
    settings = read(tmp_path, '[task]\nname = "task.py:Mine"\ndata = "sites"\nlabel = "ill"')
    assert list(settings.values()) == [f"{tmp_path}/task.py:Mine", "sites", "ill"]


def test_pairs_take_bare_words_quotes_and_the_last_value():
    settings = read_settings(["a=1 b = word c='two words' d= e=x.toml", "a=2.5 f=true"])
    assert settings == {"a": 2.5, "b": "word", "c": "two words", "d": "", "e": "x.toml", "f": True}
