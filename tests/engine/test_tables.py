import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import MAX_BYTES, read_table


def table_of(folder, text, **options):
    path = folder / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        "nu [MHz],T [K]\n50.5,1200.25\n51,-3e-2\n",
        "\ufeffnu [MHz];T [K]\r\n50,5;1200,25\r\n51;-3e-2\r\n",
        "nu [MHz]\tT [K]\r50,5\t1.200,25\r51\t\u22120,03\r",
        "Run 2018\n\nnu [MHz]   T [K]\n  50.5  1200.25\n\n  51  -3D-2 # odd\n",
        "nu [MHz] T [K]\n50,5 1200,25\n51,0 -0,03\n",
        'Low band, night; 2018\n,\n"nu [MHz]", "T [K]",\n"50.5","1,200.25",\n,,\n# gap\n51,-.03,\nEND',
        "# made by numpy\n# nu [MHz] T [K]\n50.5 1200.25\n51 -0.03\n",
        "nu,T\nMHz,K\n50.5,1200.25\n51,-0.03\n",
        "sep=;\nnu [MHz];T [K]\n50.5;1200.25\nnu [MHz];T [K]\n51;-0.03\n",
    ],
)
def test_forms_of_one_table(tmp_path, text):
    table = table_of(tmp_path, text)
    assert table.columns == ["nu [MHz]", "T [K]"]
    assert [table.numbers(0).tolist(), table.numbers(1).tolist()] == [[50.5, 51], [1200.25, -0.03]]


def test_no_header_and_missing_cells(tmp_path):
    table = table_of(tmp_path, "BEGIN\n1,,3\n4,NaN,6\n7,8,\nEND")
    assert table.columns == []
    assert table.lines == [2, 3, 4]
    np.testing.assert_array_equal(table.numbers(1), [np.nan, np.nan, 8])


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_table_of_text(tmp_path, separator):
    text = "My maps\nFile,Channel,Unit\nmap 1 a.fits,V,mK\nb.fits,94\n".replace(",", separator)
    table = table_of(tmp_path, text)
    assert table.text(table.find("file")) == ["map 1 a.fits", "b.fits"]
    assert table.text(table.find("unit", "units")) == ["mK", ""]
    assert table.find("beam") is None


def test_expected_name_tells_header_from_title(tmp_path):
    table = table_of(tmp_path, "WMAP, seven years\nfile,unit\na.fits,mK\n", expect=["file"])
    assert table.rows == [["a.fits", "mK"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1;1,234\n2;2,345\n", "line 2.*could be 1.234 or 1234"),
        ("a;b\n1;1.234\n2;2,5\n", "line 2.*could be 1.234 or 1234"),
        ("a,b\n1,oops\n2,3\n", "line 2.*'oops' is not a number"),
        ("a,b\n1,2\n2,1e999\n", "line 3.*too large"),
        ("a,b\n1,2\n2,3,5\n3,4\n", "line 3: 3 cells"),
        ("a b c\n1 2 3\n2 3\n3 4 5\n", "line 3: 2 cells"),
        ("B,b.\n1,2\n", "mean the same"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        (b"1" * (MAX_BYTES + 1), "MB at most"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        table = table_of(tmp_path, text)
        table.numbers(table.find("b"))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 3), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), (" ", "."), (" ", ",")]),
)
def test_numbers_survive_any_dialect(tmp_path_factory, rows, dialect):
    separator, mark = dialect
    lines = [separator.join(f"{value:.17e}".replace(".", mark) for value in row) for row in rows]
    table = table_of(tmp_path_factory.mktemp("table"), "\n".join([separator.join("abc"), *lines]))
    np.testing.assert_array_equal(np.transpose([table.numbers(index) for index in range(3)]), rows)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(alphabet='01a.,;\t "#\n\r[]-e', max_size=40))
def test_any_text_gives_a_table_or_a_message(tmp_path_factory, text):
    try:
        table = table_of(tmp_path_factory.mktemp("table"), text)
        assert len(table.numbers(table.width - 1)) == len(table.lines)
    except UserError as error:
        assert "table.csv" in str(error)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("f,T,notes\n50,1,\n51,2,\n101,7,total\n", ["50|1|", "51|2|", "101|7|total"]),
        ("f,T,notes\n50,1,\n51,2,\n101,3,total\n", ["50|1|", "51|2|"]),
        ("f;T\n50,5;1\n51;2\nSum;3\n", ["50,5|1", "51|2"]),
        ("name,notes,f\na,see # 3,40\nb,,50 # new, untested\n", ["a|see # 3|40", "b||50"]),
        ('name,f,notes\na,40,"one,\n\ntwo"\nb,50,\n', ["a|40|one,  two", "b|50|"]),
        ('name,f,notes\na,40,"never closed\nb,50,\n', ["a|40|never closed", "b|50|"]),
        ('name,f,notes\na,40,"\nb,50,"\n', ["a|40|", "b|50|"]),
        ('name,f\n"a, b" ,40\n# c, "d\ne,50\n', ["a, b|40", "e|50"]),
        ("name,f\n(spare),\nb,50\n", ["(spare)|", "b|50"]),
        ("f,T\n(50),(1)\n51,2\n", ["(50)|(1)", "51|2"]),
        ("\ufefff,T\n50,1\n  # night 2\n\ufefff,T\n51,2\n", ["50|1", "51|2"]),
        ("f,T\n#N/A,1\n#DIV/0!,2\n#52,3\n53,4\n", ["#N/A|1", "#DIV/0!|2", "53|4"]),
        ("50 1 (new)\n51 2 old\n", ["50|1|(new)", "51|2|old"]),
        ('"Low" band\nf,notes\n50,"a, b"\n51,\n2 rows\n', ["50|a, b", "51|"]),
        ("Low band, night\nf T\n50 1 # a, b\n51 2 # c, d\n", ["50|1", "51|2"]),
        ("5O,1\n51,2\n", ["5O|1", "51|2"]),
        ("```csv\nname,f\n----,-\na,40\n```\n", ["a|40"]),
    ],
)
def test_no_row_or_cell_of_data_vanishes(tmp_path, text, rows):
    assert ["|".join(row) for row in table_of(tmp_path, text).rows] == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,f,b\na,40,1\nb,60,2\nsum,100,5\n", "line 4 could be data or a row of totals"),
        ("a,40,1\nname,f,b\nb,60,2\n", "line 1 looks like data"),
        ("name,f,b\na,40,1\n#2,60,2\n", "line 3 could hold a name or a comment"),
        ("f,b\n50,1\n51,2\n52,3\n53;4\n", "line 5, column 'f'"),
        ('f,notes,b\n50,"one\ntwo",1\n\n51,,x\n', "line 5, column 'b'"),
    ],
)
def test_a_row_in_doubt_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        table = table_of(tmp_path, text, expect=["f"])
        table.numbers(table.find("f"))
        table.numbers(table.find("b"))


@pytest.mark.parametrize("title", ["", "Low band\n", "# "])
def test_columns_may_be_headed_by_numbers(tmp_path, title):
    table = table_of(tmp_path, f"{title}f [MHz],57000.5,57001.5\n50,--,--\n51,2,3\n52,4,5\n")
    assert table.columns == ["f [MHz]", "57000.5", "57001.5"]
    np.testing.assert_array_equal(table.numbers(2), [np.nan, 3, 5])


def test_a_seasons_stack_is_not_too_large(tmp_path):
    assert len(table_of(tmp_path, "f,notes\n" + f"50,{'x' * 1000}\n" * 17_000).rows) == 17_000


def test_a_table_of_one_column_keeps_its_header(tmp_path):
    (path := tmp_path / "files.csv").write_text("My maps\nFile\n../0/map.fits\n../1/map.fits\n")
    table = read_table(path, expect=["file"])
    assert table.text(table.find("file")) == ["../0/map.fits", "../1/map.fits"]
