import pytest

from hpcsim.bmode.io.manifest import read_manifest
from hpcsim.engine.errors import UserError


def conventions(folder, text):
    for name in ("a.fits", "b.fits"):
        (folder / name).touch()
    (folder / "maps.csv").write_text(text)
    return {file.name: row.get("polcconv") for file, row in read_manifest(folder / "maps.csv").items()}


@pytest.mark.parametrize(
    "text",
    [
        'file,notes,polcconv\na.fits,"first line,\nand a second",IAU\nb.fits,,COSMO\n',
        'notes;file;polcconv\r\n"first line\r\n\r\nthird";a.fits;IAU\r\n;b.fits;COSMO\r\n',
        'file,notes,polcconv\na.fits,"to do:\n# smooth\n# mask",IAU\nb.fits,,COSMO\n',
        "file,notes,polcconv\na.fits,see # 3,IAU\nb.fits,,COSMO\n",
        "file,polcconv,notes\na.fits,IAU,\nb.fits,COSMO,total\n",
        "channel,file,polcconv\nhalf,a.fits,IAU\nsum,b.fits,COSMO\n",
        'file,polcconv,notes\na.fits,IAU,"\nb.fits,COSMO,"\n',
        "# file,polcconv\na.fits,IAU\n#old.fits,IAU\nb.fits,COSMO\n",
        ",file,polcconv\n0,a.fits,IAU\n1,b.fits,COSMO\n",
    ],
)
def test_every_row_and_cell_is_read(tmp_path, text):
    assert conventions(tmp_path, text) == {"a.fits": "IAU", "b.fits": "COSMO"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,,unit\na.fits,IAU,K_CMB\n", "unknown column 'column 2"),
        ("a.fits,IAU\nfile,polcconv\nb.fits,IAU\n", "line 1 looks like data"),
        ('file,notes\na.fits,"one\ntwo"\nz.fits,\n', "line 4: .*z.fits is no file"),
    ],
)
def test_nothing_is_dropped_in_silence(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        conventions(tmp_path, text)
