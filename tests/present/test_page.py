"""The page as text. `tests/integration/test_browser.py` opens it in a browser."""

from pathlib import Path

from tests.support import fleet, pair


def test_the_page_shows_the_newest_date_unless_told_otherwise(cli, run):
    run(fleet(4, observed=2))
    run(fleet(3), day=5)
    assert cli("html", "report", "--out", "pages/a.html").code == 0
    page = Path("pages/a.html").read_text()
    for text in (
        "Fleet drift on 2026-03-05",
        'Conforming <b class="good">3</b><small>100% of the 3 judged',
        "Drifting <b>0</b>",
        ">3 fixed<",
        'Not judged <b class="warning">1</b>',
    ):
        assert text in page
    cli("html", "report", "--out", "b.html", "--run-date", "2026-03-01")
    assert "2026-03-05" not in Path("b.html").read_text()
    assert cli("html", "report", "--out", "c.html", "--run-date", "2026-03-02").code == 2


def test_the_page_stays_small_and_says_what_it_left_out(cli, run):
    noise = '"<&' * 100
    labels = {f"{noise}{number}": "/doc_id" for number in range(8)}
    for day in (1, 2):
        target = {f"{noise}{day}{number}": noise for number in range(25)}
        observed = dict.fromkeys(target, f"{noise}!")
        ids = (f"{noise}{number}" for number in range(day * 120, day * 120 + 240))
        run([pair(doc_id, target, observed) for doc_id in ids], day=day, labels=labels)
    cli("html", "report", "--out", "page.html")
    page = Path("page.html").read_text()
    assert len(page.encode()) < 2_000_000
    assert "Left out:" in page
    assert '"<&' not in page
