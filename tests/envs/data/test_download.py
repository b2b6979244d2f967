import random
import tarfile

import pytest

from envs.data.archives import unpack
from envs.data.download import download
from t2spo_ray.errors import DataError
from tests.envs.data.packing import packed, serve, visible

CONTENT = b"x" + random.Random(0).randbytes(3 << 20)


@pytest.mark.parametrize("lengths", [True, False])
@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_goes_on_where_it_stopped(server, tmp_path, ranges, lengths):
    remote = serve(server, "file", CONTENT)
    server.cut, server.ranges, server.lengths = 1_500_000, ranges, lengths
    with pytest.raises(DataError, match=r"stopped after 1,500,000 of 3,145,729 bytes.*again"):
        download(remote, tmp_path)
    assert not (tmp_path / "file").exists()
    server.cut = None
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert (server.starts, visible(tmp_path)) == ([0, 1_500_000], ["file"])


@pytest.mark.parametrize(
    ("sent", "settings", "message"),
    [
        (CONTENT[::-1], {}, "SHA-256 is [0-9a-f]{64}, not"),
        (CONTENT[:99], {}, "sends 99 bytes"),
        (CONTENT * 3, {"lengths": False}, "SHA-256"),
        (b"Quota exceeded", {"content_type": "text/html; charset=utf-8"}, "a web page"),
        (b"\n<!DOCTYPE html>", {}, "a web page"),
        (None, {}, "404"),
    ],
    ids=["changed", "short", "long", "html", "unlabelled html", "missing"],
)
def test_a_wrong_download_leaves_nothing(server, tmp_path, sent, settings, message):
    remote = serve(server, "file", CONTENT)
    vars(server).update(settings, files={"file": sent})
    with pytest.raises(DataError, match=f"{server.url}/file.*{message}.*--mirror"):
        download(remote, tmp_path)
    assert not visible(tmp_path)


def test_an_error_page_does_not_spoil_what_has_arrived(server, tmp_path):
    remote, server.cut = serve(server, "file", CONTENT), 1000
    for server.content_type in ("application/zip", "text/html"):
        with pytest.raises(DataError):
            download(remote, tmp_path)
    server.cut, server.content_type = None, "application/zip"
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert server.starts == [0, 1000, 1000]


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
