import io
import os
import tarfile

import pytest

from hpcsim.engine.errors import UserError
from hpcsim.engine.horovod import unpack


def archive_of(tmp_path, modes):
    with tarfile.open(tmp_path / "source.tar.gz", "w:gz") as archive:
        for name, mode in modes.items():
            member = tarfile.TarInfo(name)
            member.mode, member.size = mode, len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    return tmp_path / "source.tar.gz"


def test_sources_are_unpacked_and_scripts_stay_executable(tmp_path):
    unpack(archive_of(tmp_path, {"a/b/code.cc": 0o444, "a/configure": 0o555}), tmp_path / "out")
    assert (tmp_path / "out/a/b/code.cc").read_text() == "a/b/code.cc"
    assert [os.access(tmp_path / "out/a" / name, os.X_OK) for name in ("b/code.cc", "configure")] == [
        False,
        True,
    ]


def test_nothing_is_unpacked_outside_the_folder(tmp_path):
    with pytest.raises(UserError, match="outside its folder"):
        unpack(archive_of(tmp_path, {"../beside": 0o644}), tmp_path / "out")
    assert not (tmp_path / "beside").exists()
