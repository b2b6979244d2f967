import random
import tarfile

import pytest

from envs.data.archives import unpack
from envs.data.download import download
from t2spo_ray.errors import DataError
from tests.envs.data.packing import packed, serve, visible

CONTENT = b"x" + random.Random(0).randbytes(3 << 20)


def test_a_download_is_kept_only_once_it_is_whole(server, tmp_path):
    remote = serve(server, "file", CONTENT)
    server.cut = 1_500_000
    with pytest.raises(DataError, match="Cannot download"):
        download(remote, tmp_path)
    assert not visible(tmp_path)
    server.cut = None
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert (server.requests, visible(tmp_path)) == (2, ["file"])


@pytest.mark.parametrize(
    ("sent", "message"),
    [(CONTENT[::-1], "SHA256"), (b"<!DOCTYPE html>Quota exceeded", "SHA256"), (None, "404")],
    ids=["changed", "html", "missing"],
)
def test_a_wrong_download_leaves_nothing(server, tmp_path, sent, message):
    remote = serve(server, "file", CONTENT)
    server.files["file"] = sent
    with pytest.raises(DataError, match=f"(?s){server.url}/file.*{message}.*--mirror"):
        download(remote, tmp_path)
    assert not visible(tmp_path)


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "C:/out.txt", "{}/out.txt"])
def test_a_path_outside_the_folder_is_refused(tmp_path, suffix, name):
    (archive := tmp_path / f"a{suffix}").write_bytes(packed({name.format(tmp_path): b"x"}, suffix))
    with pytest.raises(DataError, match="outside its folder"):
        unpack(archive, tmp_path / "in", lambda name: True)
    assert visible(tmp_path) == [archive.name]


def test_a_link_is_refused(tmp_path):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(DataError, match="holds a link"):
        unpack(tmp_path / "a.tar", tmp_path / "in", lambda name: True)


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.xz", ".tar.bz2"])
@pytest.mark.parametrize("length", [0, 100, 1024, 1300, 2000])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, suffix, length):
    files = {f"{number}.txt": CONTENT[number * 512 :][:512] for number in range(8)}
    (archive := tmp_path / f"a{suffix}").write_bytes(packed(files, suffix)[:length])
    with pytest.raises(DataError, match="cut short"):
        unpack(archive, tmp_path / "in", lambda name: True)
