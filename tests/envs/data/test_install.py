"""`t2spo data`, and `env.data` on the same files."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from hypothesis import given
from hypothesis import strategies as st

import envs
from envs.alfworld import data as games
from envs.webshop import data as shop
from envs.webshop import nouns, source
from t2spo_ray.config import EnvConfig
from t2spo_ray.errors import DataError
from tests.commands import environment, t2spo
from tests.envs.data.packing import packed, serve, visible
from tests.shops import item, shop_files, write

SHOP = shop_files([item(), item("B000000002", "Café Mug")])
needs_spacy = pytest.mark.skipif(not find_spec(nouns.MODEL), reason=f"spaCy's {nouns.MODEL} is not installed")


@pytest.fixture(scope="module")
def rooms():
    """Game files that can be listed, though not played."""
    document = dict.fromkeys(("pddl_domain", "grammar", "pddl_problem"), "")
    content = json.dumps(document | {"solvable": True}).encode()
    return {f"json_2.1.1/train/pick/trial_{number}/game.tw-pddl": content for number in (1, 2)}


def titles(data=None, **settings):
    catalogue = envs.make("webshop", data=data, **settings).catalogue
    return [catalogue.product(number).title for number in range(len(catalogue))]


def test_alfworld_is_downloaded_to_where_runs_look(server, rooms, home):
    assert games.install(games.default_folder(), None, serve(server, "games.zip", packed(rooms, ".zip")))
    assert envs.load(EnvConfig()).make().tasks("train") == ("train/pick/trial_1", "train/pick/trial_2")
    assert visible(home) == ["game.tw-pddl"] * 2


@pytest.mark.slow
def test_an_existing_alfworld_data_is_used_and_nothing_is_downloaded(server, rooms, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(write(tmp_path / "mine", rooms)))
    assert t2spo("data", "alfworld", "--mirror", server.url).stdout == f"Found 2 games: env.data={tmp_path}/mine\n"
    assert (server.requests, envs.load(EnvConfig()).config.data) == (0, str(tmp_path / "mine"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alfworld", "webshop"])
def test_the_command_checks_what_a_mirror_sends(server, home, name):
    message = (
        "pip install spacy" if name == "webshop" and not find_spec(nouns.MODEL) else "does not match the known hash"
    )
    server.files = dict.fromkeys([games.OFFICIAL.name, shop.OFFICIAL["small"][0].name], b"other")
    result = t2spo("data", name, "--mirror", server.url)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert not visible(home)


@pytest.mark.parametrize("form", ["folder", "splits", "archive", "folder of archives"])
def test_alfworld_from_files_that_the_user_has(rooms, tmp_path, form):
    nested = {f"data/{name}": content for name, content in rooms.items()}
    write(
        tmp_path, {"archives/games.tar.xz": packed(nested, ".tar.xz"), "archives/other.zip": packed({"a": b""}, ".zip")}
    )
    places = {"folder": "data", "splits": "data/json_2.1.1", "archive": "archives/games.tar.xz"}
    given = write(tmp_path, nested) / places.get(form, "archives")
    assert games.install(tmp_path / "out", given)
    assert len(envs.make("alfworld", data=tmp_path / "out").tasks("train")) == 2
    assert len(envs.make("alfworld", data=given).tasks("train")) == 2


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"../out": b""}, "outside its folder"), ({"json_2.1.1/train/pick/trial_3/game.tw-pddl": b"{"}, "trial_3")],
)
def test_a_bad_archive_of_games_leaves_nothing(rooms, tmp_path, extra, message):
    write(tmp_path, {"games.zip": packed(rooms | extra, ".zip")})
    with pytest.raises(DataError, match=message):
        games.install(tmp_path / "out", tmp_path / "games.zip")
    assert visible(tmp_path) == ["games.zip"]


@pytest.mark.parametrize(
    "files",
    [
        SHOP,
        {f"data/{name}": content for name, content in SHOP.items()},
        {
            name + suffix: pack(content)
            for (name, content), (suffix, pack) in zip(
                SHOP.items(), {".xz": lzma.compress, ".gz": gzip.compress, ".bz2": bz2.compress}.items(), strict=True
            )
        },
        {
            name: json.dumps(json.loads(content), indent=2, ensure_ascii=False)
            .replace("\n", "\r\n")
            .encode("utf-8-sig")
            for name, content in SHOP.items()
        },
        {"shop.zip": packed({f"a/b/{name}": content for name, content in SHOP.items()}, ".zip")},
    ],
    ids=["plain", "a clone", "packed", "saved on Windows", "archive"],
)
def test_webshop_from_files_that_the_user_has(tmp_path, files):
    given = write(tmp_path / "given", files)
    assert shop.install(shop.default_folder(None), given, None, [])
    assert titles() == titles(given) == ["Red Mug", "Café Mug"]
    assert visible(given) == sorted(name.rpartition("/")[2] for name in files)


@pytest.mark.slow
def test_the_command_never_overwrites(tmp_path):
    command = ["data", "webshop", "--from", write(tmp_path / "given", SHOP), "--to"]
    assert "Prepared 2 products with 2 synthetic and 0 human goals" in t2spo(*command, tmp_path / "out").stdout
    assert "already holds 2 products" in t2spo(*command, tmp_path / "out").stderr
    assert "is not empty" in t2spo(*command, tmp_path / "given").stderr
    assert visible(tmp_path / "given") == sorted(SHOP)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"items_shuffle_1000.json": SHOP["items_shuffle_1000.json"][:-1]}, r"items_shuffle_1000\.json.*cut short"),
        ({"items_shuffle_1000.json": b"<html>"}, "starts with '<html>'"),
        ({"items_shuffle_1000.json": b"[]"}, "holds no products"),
        ({"items_shuffle_1000.json": b'[{"asin": "A"}]'}, "Product 1 in .*small_description"),
        (shop_files([item(), item("B2", name=None)]), "Product 2 in .*not a string"),
        ({"items_ins_v2_1000.json": b""}, r"items_ins_v2_1000\.json.*not JSON"),
        ({"items_human_ins.json": b'{"B000000001": [{}]}'}, r"instruction in .*items_human_ins\.json"),
        ({"title_nouns.json": b'{"B000000001": []}'}, "no list of nouns for B000000002"),
        ({"items_shuffle.json": b"[]"}, "both catalogues"),
        ({"items_ins_v2_1000.json": None}, r"lacks items_ins_v2_1000\.json"),
    ],
)
def test_damaged_webshop_files_are_named_and_leave_nothing(tmp_path, home, change, message):
    given = write(tmp_path / "given", {name: data for name, data in (SHOP | change).items() if data is not None})
    with pytest.raises(DataError, match=message):
        shop.install(home / "out", given, None, [])
    assert not visible(home)


def test_a_catalogue_is_chosen_by_name_and_never_swapped(tmp_path):
    given = write(tmp_path / "given", shop_files([item(name="Full")], ending="") | SHOP)
    assert (titles(given, catalogue="full"), len(titles(given, catalogue="small"))) == (["Full"], 2)
    shop.install(tmp_path / "out", given, "small", [])
    with pytest.raises(DataError, match="holds the small catalogue"):
        titles(tmp_path / "out", catalogue="full")


@pytest.mark.parametrize("name", ["products.jsonl", "holders.npy", "synthetic.order.npy", "webshop.json"])
def test_a_damaged_prepared_folder_is_named(tmp_path, name):
    shop.install(tmp_path / "out", write(tmp_path / "given", SHOP), None, [])
    (tmp_path / "out" / name).write_bytes((tmp_path / "out" / name).read_bytes()[:-3])
    with pytest.raises(DataError, match="out is damaged"):
        titles(tmp_path / "out")


def test_changed_files_are_prepared_again_and_once_among_many_askers(tmp_path, home):
    given = write(tmp_path / "given", SHOP)
    with ThreadPoolExecutor(4) as pool:
        assert {len(catalogue) for catalogue in pool.map(shop.open_catalogue, [given] * 4)} == {2}
    assert len(shop.open_catalogue(write(given, shop_files([item()])))) == 1
    assert visible(home).count("webshop.json") == 2


@given(st.lists(st.text(max_size=20), max_size=6), st.integers(1, 40), st.sampled_from([None, 1]))
def test_streaming_equals_loading_wherever_the_chunks_end(tmp_path_factory, names, chunk, indent):
    items = [item(f"B{number}", name) for number, name in enumerate(names)]
    path = write(tmp_path_factory.mktemp("stream"), {"a.json": json.dumps(items, indent=indent).encode()}) / "a.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "CHUNK", chunk)
        assert [product.title for product in source.read_products(path, {})] == names


@pytest.mark.slow
@needs_spacy
def test_webshop_is_downloaded_and_its_titles_are_tagged(server, home):
    files = shop_files([item(name="A very soft blanket for the sofa")])
    remotes = [serve(server, name, content) for name, content in files.items() if name.startswith("items")]
    assert shop.install(shop.default_folder(None), None, None, remotes)
    assert (home / "webshop/nouns.jsonl").read_text() == '["blanket","sofa"]\n'
    assert not visible(home / "downloads")


@pytest.mark.slow
@needs_spacy
def test_a_process_that_plays_never_imports_spacy(tmp_path):
    given = write(tmp_path / "given", {name: content for name, content in SHOP.items() if name.startswith("items")})
    script = (
        f"import envs, sys; print(envs.make('webshop', data={str(given)!r}).catalogue.summary, 'spacy' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert "'nouns': 'en_core_web_sm" in printed
    assert printed.endswith("False\n")


def test_with_neither_a_table_nor_spacy_the_fix_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, nouns.MODEL, None)
    with pytest.raises(DataError, match="python -m spacy download en_core_web_sm"):
        titles(write(tmp_path, {name: content for name, content in SHOP.items() if name.startswith("items")}))
