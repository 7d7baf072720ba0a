from collections import Counter

from hpcsim.engine.files import PACKAGE


def test_no_folder_holds_more_than_15_modules():
    folder, count = Counter(path.parent for path in PACKAGE.rglob("*.py")).most_common(1)[0]
    assert count <= 15, folder
