import hashlib
import io
import tarfile
import zipfile

from envs.data.download import Remote


def packed(files, suffix):
    buffer = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:" + suffix.removeprefix(".tar").lstrip(".")) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def serve(server, name, content):
    server.files[name] = content
    return Remote(name, f"{server.url}/{name}", hashlib.sha256(content).hexdigest())


def visible(folder):
    """All under a folder but lock files and the folders that only hold those."""
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
