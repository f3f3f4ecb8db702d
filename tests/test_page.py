"""The HTML report, in a real browser."""

import shutil
from contextlib import contextmanager

import pytest

import support
from known import copy

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")


@contextmanager
def opened(path, **options):
    problems = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page = browser.new_page(**options)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert problems == []


def page_of(name, folder):
    """From the saved JSON alone."""
    program = copy(name, folder)
    support.run("main.py", cwd=folder)
    program.unlink()
    assert support.cli("report", "report.json", "--html", "report.html", cwd=folder).returncode == 0
    return folder / "report.html"


def test_the_picture_can_be_explored(tmp_path):
    with opened(page_of("passenger_forecast", tmp_path)) as page:
        picture = page.locator("[data-view=main] svg")
        picture.locator(".node.fault").click()
        assert "self.lstm(window" in page.inner_text(".details") and "(freed)" in page.inner_text(".details")
        page.click("text=Unfold")
        assert picture.is_hidden() and page.locator(".node:visible").count() >= 2
        page.keyboard.press("Enter")  # the focus is on "Fold again"
        assert picture.is_visible()

        boxes = [home := picture.get_attribute("viewBox")]
        for key in ("+", "ArrowRight"):
            page.keyboard.press(key)
            boxes.append(picture.get_attribute("viewBox"))
        picture.hover()
        page.mouse.down()
        page.mouse.move(700, 300, steps=3)
        page.mouse.up()
        assert len({*boxes, picture.get_attribute("viewBox")}) == 4
        page.click("text=Fit")
        assert list(map(float, picture.get_attribute("viewBox").split())) == list(map(float, home.split()))

        page.fill("[type=search]", "self.head")
        assert picture.locator(".match").count() == 1 < picture.locator(".unmatched").count()
        page.fill("[type=search]", "")
        picture.locator(".node.fails").focus()
        page.keyboard.press("Enter")
        assert "loss.backward()" in page.inner_text(".details")

        page.focus("[type=range]")
        page.keyboard.press("ArrowRight")
        assert "loss runs and frees" in page.inner_text("output") and picture.locator(".emptied").count() == 1
        page.keyboard.press("End")
        assert "self.hidden_cell cannot run" in page.inner_text("output")


def test_a_leak_is_plotted_in_light_and_dark(tmp_path):
    with opened(page_of("invariant_risk_history", tmp_path), color_scheme="dark") as page:
        assert len(page.get_attribute(".growth polyline", "points").split()) > 20
        background = "getComputedStyle(document.body).backgroundColor"
        dark = page.evaluate(background)
        page.click("#theme")
        assert (dark, page.evaluate(background)) == ("rgb(13, 17, 23)", "rgb(246, 248, 250)")


def test_the_users_text_stays_text(tmp_path):
    comment = "  # " + " ".join(support.AWKWARD)
    source = support.CARRIED.replace("state", "状态").replace("cell(x, 状态)", "cell(x, 状态)" + comment)
    support.write(tmp_path, source, "<b>&.py")
    done = support.cli("run", "--html", "report.html", "<b>&.py", cwd=tmp_path)
    assert comment in done.stderr[done.stderr.index("error[") :]
    with opened(tmp_path / "report.html") as page:
        page.locator("[data-view=main] .node.fault").click()
        assert comment in page.inner_text("dl") and comment in page.inner_text(".details")
        assert "<b>&.py:" in page.inner_text("dl") and page.locator("script").count() == 1
