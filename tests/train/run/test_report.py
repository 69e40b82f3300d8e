import html

from support.commands import train_to


def test_the_report_is_self_contained_and_keeps_users_text_as_text(tmp_path, cache):
    name = "<img src=x onerror=alert(1)>"
    train_to(tmp_path / name, cache, steps=3)
    page = (tmp_path / name / "report.html").read_text()
    assert name not in page and html.escape(name) in page
    assert page.count("<svg") == 4 and "vllm serve" in page and "<script" not in page and "href" not in page
