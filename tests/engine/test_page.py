import pandas as pd
from matplotlib.figure import Figure as Canvas

from hpcsim.engine.report.page import Figure, Page, Section, write_page


def test_text_stays_text_and_figures_are_inside_the_page(tmp_path):
    text = '"><script>alert(1)</script>'
    parts = [text, pd.DataFrame({text: [text]}), Figure("plot", text, Canvas())]
    page = Page(title=text, headline=text, sections=[Section(text, parts)])
    html = write_page(page, tmp_path, appendix={text: text}).read_text()
    assert "<script" not in html and html.count("&lt;script&gt;") == 12
    assert 'src="data:image/png;base64,' in html and (tmp_path / "plot.png").exists()
