import re

import numpy as np
import pandas as pd
import pytest

from hpcsim.engine.errors import UserError
from hpcsim.global21.io import reflection
from hpcsim.global21.io.curves import read_curves
from hpcsim.global21.io.reflection import read_reflection
from hpcsim.global21.io.spectrum import Grid, on_grid, read_spectra
from hpcsim.global21.pipeline.settings import Columns

GRID = Grid(np.arange(50.0, 56), np.array([0.0, 1, 1, 1, 1, 1]))


def read_spectrum(path, **options):
    (spectrum,) = read_spectra(path, **options)
    return spectrum


@pytest.fixture
def file(tmp_path):
    def write(text):
        (path := tmp_path / "table.csv").write_bytes(text.encode())
        return path

    return write


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("Frequency [MHz], Weight, a: Tsky [K], e: T21 [K]\n50.5,1,4000.25,0\n51,1,3900,0\n", {}),
        ("Low band\r\n\r\nfreq (Hz);Temperature (mK)\r\n51e6;3900000\r\n\r\n50,5e6;4000250\r\n", {}),
        ("# night 1\nNU_KHZ\tT_sky_K\n50500\t4000.25\n# gap\n51000\t3900\n", {}),
        ("# freq/GHz T/K\n0.0505 4000.25\n0.051 3900\n", {}),
        ("freqMHz,Temperature in K\n50.5,4000.25\n51,3900\n", {}),
        ("f [MHz],T [K],Tsky [K]\n50.5,1,4000.25\n51,2,3900\n", {"temperature": "tsky"}),
        (
            "4000.25 50.5\n3900 51\n",
            {"frequency": "2", "temperature": 1, "frequency_unit": "MHz", "temperature_unit": "K"},
        ),
    ],
)
def test_forms_of_one_spectrum(file, text, given):
    spectrum = read_spectrum(file(text), given=Columns(**given))
    np.testing.assert_allclose(
        [spectrum.frequency_mhz, spectrum.temperature_k], [[50.5, 51], [4000.25, 3900]]
    )


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        ("freq,T [K]\n50,1\n", {}, "'freq' names no unit.*--frequency-unit"),
        ("freq [MHz],T [Jy]\n50,1\n", {}, "cannot be in 'Jy'"),
        ("freq [MHz],T [K]\n50,1\n", {"temperature_unit": "mK"}, "is in K, but mK was given"),
        ("freq [MHz],T [K],Tsky [K]\n50,1,2\n", {}, "could each be meant.*--column"),
        ("freq [MHz],T [K]\n50,1\n", {"temperature": "Tcal"}, "no column 'Tcal'"),
        ("freq [MHz],T [K]\n50,1\n", {"weight": 2}, "chosen for two"),
        ("50 1\n51 2\n", {}, "no header"),
        ("freq [MHz],T [K],flag\n50,1,1\n", {}, "may mark bad channels"),
        ("freq [MHz],T [K]\n50,1\n50,2\n", {}, "line 3: this frequency occurs twice"),
        ("freq [MHz],T [K],w\n50,1,-1\n", {}, "line 2: the weight is negative"),
        ("freq [MHz],T [K],w\n50,1,0\n51,nan,1\n", {}, "no data"),
        ("freq [MHz],T [K]\n51,1\n52.3,1\n53,1\n54,1\n", {}, "52.3 MHz is none of them"),
        ("freq [Hz],T [K]\n51,1\n52,1\n53,1\n", {}, "it has 0 of them"),
        ("freq [MHz],T [K]\n51,1\n52,0\n53,1\n", {}, "line 3: the temperature"),
    ],
)
def test_ambiguity_names_its_cause(file, text, given, message):
    with pytest.raises(UserError, match=message):
        on_grid(read_spectrum(file(text), given=Columns(**given)), GRID)


def test_unused_channels_never_count(file):
    text = "freq [MHz],T [K],weight\n50,9,1\n51,1000,2\n52,-999,0\n53,nan,1\n54,4000,4\n55,5000,6\n70,1,1\n"
    channels, temperature, weights = on_grid(read_spectrum(file(text)), GRID)
    assert (channels.tolist(), temperature.tolist()) == ([0, 3, 4], [1000, 4000, 5000])
    np.testing.assert_allclose(weights, [0.5, 1, 1.5])


@pytest.mark.parametrize(
    "text",
    [
        "BEGIN\n5e7,0.06,-0.08\n6e7,0,0.01\nEND",
        "Im(S11);Re(S11);Frequency [MHz]\n0,01;0;60\n-0,08;0,06;50\n",
        "freq_GHz magnitude_dB\n0.05 -20\n0.06 -40\n",
    ],
)
def test_forms_of_one_reflection(file, text):
    frequency, gamma = read_reflection(file(text))
    np.testing.assert_allclose([frequency, np.abs(gamma)], [[50, 60], [0.1, 0.01]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5e7,-20,35\n", "reflect more than it receives"),
        ("5e7,0.1\n6e7,0.2\n", "no column is named"),
        ("freq,mag\n5e7,-0.5\n", "negative magnitude"),
        ("5e7,0.1,0\n6e7,,0\n", "line 2: a value is missing"),
    ],
)
def test_reflection_faults(file, text, message):
    with pytest.raises(UserError, match=message):
        read_reflection(file(text))


def test_columns_that_are_not_used_are_named(file):
    assert read_spectrum(file("f [MHz],Tcal [K],T [K],,notes\n50,1,2,3,x\n")).unused == [
        "Tcal [K]",
        "column 4 (no name)",
    ]
    assert reflection.unused_columns(file("freq,mag,flag,notes\n5e7,0.1,1,x\n")) == ["flag"]


def test_the_edges_release_is_read_as_numpy_reads_it(data):
    path = data / "edges" / "figure1_plotdata.csv"
    spectrum, expected = read_spectrum(path), np.loadtxt(path, delimiter=",", skiprows=1).T
    np.testing.assert_array_equal(
        [spectrum.frequency_mhz, spectrum.weights, spectrum.temperature_k], expected[:3]
    )
    (path,) = (data / "edges").glob("S11_*.csv")
    _, real, imaginary = np.loadtxt(path, delimiter=",", comments=["BEGIN", "END"]).T
    np.testing.assert_array_equal(read_reflection(path)[1], real + 1j * imaginary)


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("Day;f [MHz];T [K]\nb;50;3\na;51;2\nb;51;4\na;50;1", {}),
        ("f [MHz],T [K]\n50,3\n51,4\n50,1\n51,2", {}),
        (
            "freq 50 MHz tantenna 3 K\nfreq 51 MHz tantenna 4 K\nfreq 50 MHz tantenna 1 K\nfreq 51 MHz tantenna 2 K",
            {},
        ),
        ("LST (deg),f [MHz],T [K]\n15,50,3\n45,50,1\n15,51,4\n45,51,2", {}),
    ],
)
def test_forms_of_two_spectra(file, text, given):
    spectra = read_spectra(file(text), given=Columns(**given))
    assert [one.temperature_k.tolist() for one in spectra] == [[3, 4], [1, 2]]
    np.testing.assert_allclose([one.lst_hours for one in spectra], [1, 3] if "LST" in text else np.nan)


def test_a_day_and_a_time_are_the_same_however_they_are_typed(tmp_path):
    rows = ["Mon,1.5,50,9", "mon,1.50,51,8", "MON,\uff11.5,52,7", "Tue,1.5,50,6", "Tue,1.5,51,5"]
    (path := tmp_path / "a.csv").write_text("\n".join(["day,lst,freq [MHz],T [K]", *rows]), encoding="utf-8")
    assert [one.temperature_k.tolist() for one in read_spectra(path)] == [[9, 8, 7], [6, 5]]


def test_edgess_days_are_read_as_numpy_reads_them(data):
    path = data / "edges/spesum2_H2Case.txt"
    days = read_spectra(path, given=Columns(frequency_unit="MHz"))
    found = [[one.frequency_mhz, one.temperature_k, one.weights] for one in days]
    np.testing.assert_array_equal(
        found, np.loadtxt(path, usecols=(1, 3, 9)).reshape(138, 128, 3).swapaxes(1, 2)
    )


def test_touchstone_files_are_read_in_each_format(data, tmp_path):
    path = data / "edges/2023_070_11_ant.s1p"
    hertz, decibels, degrees = np.loadtxt(path, comments=["BEGIN", "END", "DB"]).T
    gamma = 10 ** (decibels / 20) * np.exp(1j * np.radians(degrees))
    np.savetxt(
        tmp_path / "a.S1P",
        np.c_[hertz / 1e9, gamma.real, gamma.imag],
        header="! µ\n# GHz S RI R 50",
        comments="",
        encoding="latin-1",
    )
    for file in (path, tmp_path / "a.S1P"):
        np.testing.assert_allclose(read_reflection(file), [hertz / 1e6, gamma])
    (tmp_path / "b.s1p").write_text("5e7 -20 30\n6e7 -20 40")
    with pytest.raises(UserError, match="does not say its format"):
        read_reflection(tmp_path / "b.s1p")


MHZ = np.linspace(50, 100, 40)
SKY = 1500 * (MHZ / 75) ** -2.5
BAND = Grid(MHZ, np.ones(40))
ALL = Columns(temperature="all", temperature_unit="K", weight="none")


@pytest.fixture
def table(file):
    return lambda columns, **options: file(pd.DataFrame(columns).to_csv(**{"index": False} | options))


@pytest.mark.parametrize(("header", "scale"), [("T [mK]", 1), ("T [K]", 1000)])
def test_a_sky_in_the_other_unit_is_refused(table, header, scale):
    with pytest.raises(UserError, match="in K or in mK"):
        on_grid(read_spectrum(table({"f [MHz]": MHZ, header: scale * SKY})), BAND)


@pytest.mark.parametrize("header", ["time [s]", "time"])
def test_integration_times_are_no_days(table, header):
    seconds = np.where(np.arange(40) % 3, 100, 50)
    path = table({"f [MHz]": MHZ, "T [K]": SKY, header: seconds})
    with pytest.raises(UserError, match=r"integration times.*--weight-column"):
        read_spectra(path)
    assert read_spectrum(path, given=Columns(weight=header)).weights.tolist() == seconds.tolist()
    np.testing.assert_array_equal(read_spectrum(path, given=Columns(weight="none")).temperature_k, SKY)


def test_a_time_still_parts_spectra_that_lack_some_channels(table):
    rows = np.r_[0:38, 3:40]
    path = table({"time [s]": [0] * 38 + [86400] * 37, "f [MHz]": MHZ[rows], "T [K]": SKY[rows]})
    assert [len(one.lines) for one in read_spectra(path)] == [38, 37]


@pytest.mark.parametrize(
    ("header", "values"),
    [("channel", np.arange(40)), ("index", 1000 + np.arange(40)), ("sigma [K]", SKY / 1e5)],
)
def test_all_columns_must_be_spectra(table, header, values):
    with pytest.raises(UserError, match=re.escape(f"'{header}' is no spectrum like")):
        read_spectra(table({header: values, "f [MHz]": MHZ, "mon": SKY, "tue": SKY + 1}), given=ALL)


@pytest.mark.parametrize("names", [("mon", "tue"), ("57000.5", "57001.5"), ("57000", "57001")])
def test_a_column_for_each_day_between_row_numbers_and_remarks(table, names):
    days = [SKY, 4 * SKY * (MHZ / 75) ** 0.15]
    path = table({"f [MHz]": MHZ, **dict(zip(names, days, strict=True)), "Remarks": "fine"}, index=True)
    np.testing.assert_array_equal([one.temperature_k for one in read_spectra(path, given=ALL)], days)
    chosen = read_spectrum(path, given=Columns(temperature=names[1], temperature_unit="K"))
    np.testing.assert_array_equal(chosen.temperature_k, days[1])


def test_masked_channels_as_numpy_and_astropy_write_them(file):
    text = "f [MHz],T [K],w\n51,4000,True\n52,inf,False\n53,--,True\n54,3500,TRUE\n55,-inf,0\n"
    channels, temperature, _ = on_grid(read_spectrum(file(text)), GRID)
    assert (channels.tolist(), temperature.tolist()) == ([0, 3], [4000, 3500])
    with pytest.raises(UserError, match="line 3: the temperature"):
        on_grid(read_spectrum(file(text.replace("False", "True"))), GRID)


def test_curves_may_have_remarks(table):
    path = table({"f [MHz]": MHZ, "a [mK]": -MHZ, "Remarks": "fine"})
    np.testing.assert_allclose(read_curves(path, None, MHZ)[1], [-MHZ / 1000])


@pytest.mark.parametrize("header", ["S11(DB),S11(DEG)", "S11 [dB],phase", "dB(S11),ang(S11)"])
def test_a_reflection_in_decibels_as_analysers_head_it(file, header):
    gamma = read_reflection(file(f"Freq(Hz),{header}\n5e7,-20,30\n6e7,-40,35\n"))[1]
    np.testing.assert_allclose(abs(gamma), [0.1, 0.01])


OHM = 60 + 20j
VERSION_2 = "[Version] 2.0\n# MHz {} RI R 50\n[Number of Ports] 1\n[Reference] 75\n[Network Data]"


@pytest.mark.parametrize(
    ("name", "heading", "value"),
    [
        ("a.s1p", "# MHz RI", (OHM - 50) / (OHM + 50)),
        ("a.s1p", "# S RI MHz R 50 ! any order", (OHM - 50) / (OHM + 50)),
        ("a.s1p", "# MHz S RI R 75", (OHM - 75) / (OHM + 75)),
        ("a.s1p", "# MHz Y RI R 50", 50 / OHM),
        ("a.s1p", "# MHz Z RI R 75", OHM / 75),
        ("a.ts", VERSION_2.format("S"), (OHM - 75) / (OHM + 75)),
        ("a.ts", VERSION_2.format("Y"), 1 / OHM),
        ("a.ts", VERSION_2.format("Z"), OHM),
    ],
)
def test_one_antenna_in_every_touchstone_form(tmp_path, name, heading, value):
    (tmp_path / name).write_text("\n".join([heading, *(f"{f} {value.real} {value.imag}" for f in (50, 60))]))
    frequency, gamma = read_reflection(tmp_path / name)
    np.testing.assert_allclose(frequency, [50, 60])
    np.testing.assert_allclose(gamma, (OHM - 50) / (OHM + 50))
