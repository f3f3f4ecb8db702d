"""The HTML report, in a real browser."""

import json
import shutil

import pytest
from torch import nn

import forked
import gradsan
import support
from known import copy
from networks import Decoder, ResNet, Unrolled, loss_of

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
OFFLINE = {"network.dns.disabled": True, "network.captive-portal-service.enabled": False}


def page_of(name, folder):
    """From the saved JSON alone."""
    program = copy(name, folder)
    forked.run("main.py", cwd=folder)
    program.unlink()
    assert forked.cli("report", "report.json", "--html", "report.html", cwd=folder).returncode == 0
    return folder / "report.html"


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    return page_of("passenger_forecast", tmp_path_factory.mktemp("forecast"))


def test_the_picture_can_be_explored(forecast, opened):
    with opened(forecast) as page:
        picture = page.locator("[data-view=main] svg")
        picture.locator(".node.fault").click()
        assert "self.lstm(window" in page.inner_text(".details") and "(freed)" in page.inner_text(".details")
        page.click("text=Unfold")
        assert picture.is_hidden() and page.locator(".node:visible").count() >= 2
        page.keyboard.press("Enter")  # the focus is on "Fold again"
        assert picture.is_visible()

        places = [picture.bounding_box()]
        for key in ("+", "ArrowRight"):
            page.keyboard.press(key)
            places.append(picture.bounding_box())
        page.locator(".view").hover()
        page.mouse.down()
        page.mouse.move(700, 300, steps=3)
        page.mouse.up()
        assert len({str(place) for place in [*places, picture.bounding_box()]}) == 4
        page.click("text=Fit")
        assert picture.bounding_box()["height"] <= page.locator(".view").bounding_box()["height"]

        page.fill("[type=search]", "no such thing")
        assert page.inner_text(".hits") == "no hits"
        page.fill("[type=search]", "")
        picture.locator(".node.event.fails").focus()
        page.keyboard.press("Enter")
        assert "loss.backward()" in page.inner_text(".details")

        page.focus("[type=range]")
        page.keyboard.press("ArrowRight")
        assert "loss runs and frees" in page.inner_text("output") and picture.locator(".emptied").count() == 1
        page.keyboard.press("End")
        assert "self.hidden_cell cannot run" in page.inner_text("output")
        assert is_seen(page.locator("output")) and is_seen(picture.locator(".running.fault"))


def test_a_leak_is_plotted_in_light_and_dark(tmp_path, opened):
    with opened(page_of("invariant_risk_history", tmp_path), color_scheme="dark") as page:
        assert len(page.get_attribute(".growth polyline", "points").split()) > 20
        background = "getComputedStyle(document.body).backgroundColor"
        dark = page.evaluate(background)
        page.click("#theme")
        assert (dark, page.evaluate(background)) == ("rgb(13, 17, 23)", "rgb(246, 248, 250)")
        page.reload()
        assert page.evaluate(background) == "rgb(246, 248, 250)"


def test_the_users_text_stays_text(tmp_path, opened):
    comment = "  # " + " ".join(support.AWKWARD)
    source = support.CARRIED.replace("state", "状态").replace("cell(x, 状态)", "cell(x, 状态)" + comment)
    support.write(tmp_path, source, "<b>&.py")
    done = forked.cli("run", "--html", "report.html", "<b>&.py", cwd=tmp_path)
    assert comment in done.stderr[done.stderr.index("error[") :]
    with opened(tmp_path / "report.html") as page:
        page.locator("[data-view=main] .node.fault").click()
        assert comment in page.inner_text("dl") and comment in page.inner_text(".details")
        assert page.inner_text("h2 code") == "状态"
        assert "<b>&.py:" in page.inner_text("dl") and page.locator("script").count() == 1


IS_SEEN = """node => {
    const { left, right, top, bottom } = node.getBoundingClientRect();
    const at = (x, y) => document.elementFromPoint(x, y);
    // A box of a picture has round corners, through which the drawing shows.
    const ground = node.closest("svg") ?? node;
    const corners = [left + 3, right - 3].flatMap((x) => [at(x, top + 3), at(x, bottom - 3)]);
    return node.contains(at((left + right) / 2, (top + bottom) / 2)) && corners.every((one) => ground.contains(one));
}"""
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


def is_seen(locator):
    """All of it is on the screen, cut off by no frame, and under nothing else."""
    return locator.evaluate(IS_SEEN)


def drawn(model, folder):
    with gradsan.watch():
        gradsan.draw(loss_of(model), model=model).save(folder / "graph.html")
    return folder / "graph.html"


@pytest.fixture(scope="module")
def drawing(tmp_path_factory):
    return drawn(Decoder(), tmp_path_factory.mktemp("page"))


def test_what_is_covered_or_cut_off_is_not_seen(drawing, opened):
    with opened(drawing, **DESKTOP) as page:
        boxes = page.locator(".node[role=button]")
        assert is_seen(boxes.first) and not is_seen(boxes.last)
        page.add_style_tag(content="header { position: fixed; inset: 0; z-index: 1 }")
        assert not is_seen(boxes.first)


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_chosen_or_running_box_is_in_view_with_the_controls(screen, drawing, forecast, opened):
    for path in (drawing, forecast):
        with opened(path, **screen) as page:
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
            controls = page.locator("[type=search], .details b, [type=range], [data-do=close]").all()
            for box in page.locator(".node[role=button]").all()[::3]:
                box.click()
                assert is_seen(box) and all(map(is_seen, controls))
            page.focus("[type=range]")
            for _ in range(int(page.get_attribute("[type=range]", "max"))):
                page.keyboard.press("ArrowRight")
                assert is_seen(page.locator(".running")) and is_seen(page.locator("output"))
            page.click("[data-do=close]")
            assert page.locator(".details").is_hidden() and page.locator(".chosen").count() == 0
            page.keyboard.press("Enter")  # the focus is back on the box
            assert is_seen(page.locator(".details b"))
            page.keyboard.press("Escape")
            assert page.locator(".details").is_hidden()


def hits_of(page, wanted):
    """The title of each hit, which must be in view."""
    page.fill("[type=search]", wanted)
    titles = []
    for _ in range(int(page.inner_text(".hits").split()[-1])):
        assert is_seen(page.locator(".node.chosen.match")) and is_seen(page.locator(".hits"))
        titles.append(page.inner_text(".details b"))
        page.keyboard.press("Enter")
    return titles


def test_search_reaches_a_folded_layer_and_counts_hits(drawing, opened):
    with opened(drawing) as page:
        for name in ("h.3", "lm_head", "h.4.mlp.1"):
            assert hits_of(page, name) == [name]
        assert hits_of(page, "c_attn") == [f"h.{i}.attn.c_attn" for i in range(6)]
        # The first block is drawn open, so no one box has its name.
        assert [title[:3] for title in hits_of(page, "Block")] == [f"h.{i}" for i in range(6)]
        assert [title[:7] for title in hits_of(page, "mlp")] == [f"h.{i}.mlp" for i in range(6)]


def test_search_finds_each_layer_of_a_class_and_prefers_a_module_to_its_weights(tmp_path, opened):
    model = ResNet()
    with opened(drawn(model, tmp_path)) as page:
        convolutions = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
        assert hits_of(page, "Conv2d") == convolutions
        assert "Conv2d" in page.inner_text(".details")
        for wanted in ("layer1", "layer"):
            assert not [title for title in hits_of(page, wanted) if title.endswith(("weight", "bias"))]


def test_only_the_open_drawing_is_in_the_document(tmp_path, opened):
    """With all of them there, each key of a search took long on an unrolled network."""
    with opened(drawn(Unrolled(), tmp_path)) as page:
        page.fill("[type=search]", "sigmoid")
        assert page.inner_text(".hits") == "1 of 60" and is_seen(page.locator(".chosen"))
        assert page.locator("figure svg").count() == 1


def test_words_are_explained_by_touch_and_by_keyboard(tmp_path, opened):
    with opened(page_of("soft_actor_critic", tmp_path), **PHONE) as page:
        meaning = page.locator(":popover-open p")
        page.locator("h2 >> text=Addmm").tap()
        assert is_seen(meaning) and "nn.Linear" in meaning.inner_text()
        page.locator(":popover-open >> text=Close").tap()
        page.focus(".key >> text=leaf")
        page.keyboard.press("Enter")
        assert is_seen(meaning) and "no op made" in meaning.inner_text()
        page.keyboard.press("Escape")
        assert meaning.count() == 0
        page.locator(".node.fault").tap()
        assert "Addmm: A matrix product" in page.inner_text(".details")


def test_the_replay_of_an_earlier_releases_report_ends_at_the_failure(tmp_path, opened):
    boxes = [
        {"title": "weight", "order": 2},
        {"title": "old", "order": 1, "marks": ["freed"]},
        {"title": "loss", "order": 0},
    ]
    finding = {"kind": "shared-graph", "message": "twice", "picture": {"boxes": boxes}}
    (tmp_path / "report.json").write_text(json.dumps({"schema": 1, "findings": [finding]}))
    forked.cli("report", "report.json", "--html", "report.html", cwd=tmp_path)
    with opened(tmp_path / "report.html") as page:
        page.locator("[type=range]").press("End")
        assert page.inner_text("output").startswith("2 of 2: old cannot run") and is_seen(page.locator(".running"))


def test_the_wheel_zooms_at_the_pointer_and_the_view_follows_tab(drawing, opened):
    with opened(drawing) as page:
        box = page.locator("[data-view=main] .box-2")
        before = box.bounding_box()
        page.mouse.move(before["x"], before["y"])
        page.keyboard.down("Control")
        for _ in range(4):
            page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        page.wait_for_timeout(200)
        after = box.bounding_box()
        assert after["width"] > 1.5 * before["width"]
        assert (after["x"], after["y"]) == pytest.approx((before["x"], before["y"]), abs=6)
        page.focus(".view")
        for _ in range(14):
            page.keyboard.press("Tab")
            assert is_seen(page.locator(".node:focus"))


def test_on_a_phone_the_text_can_be_read_and_the_page_scrolls_and_pinches(forecast, opened):
    with opened(forecast, **PHONE) as page:
        assert page.locator("header p").bounding_box()["width"] > 300
        assert page.locator(".view svg").bounding_box()["width"] <= page.locator(".view").bounding_box()["width"]
        assert min(one.bounding_box()["height"] for one in page.locator("[data-view=main] text").all()) > 10
        page.evaluate("scrollTo(0, 1e5)")
        device, picture = page.context.new_cdp_session(page), page.locator("[data-view=main] svg")

        def touch(*moments):
            for i, points in enumerate([*moments, []]):
                kind = "touchStart" if not i else "touchMove" if points else "touchEnd"
                device.send(
                    "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y} for x, y in points]}
                )
                page.wait_for_timeout(30)

        bottom = page.evaluate("scrollY")
        page.evaluate("document.querySelector('.view').scrollTop = 0")
        touch(*([(200, y)] for y in range(250, 400, 30)))
        assert page.evaluate("scrollY") < bottom - 50
        page.wait_for_timeout(1000)  # the fling
        page.evaluate("scrollTo(0, 1e5)")
        width = picture.bounding_box()["width"]
        touch(*([(200 - d, 300), (200 + d, 300)] for d in range(40, 120, 20)))
        assert picture.bounding_box()["width"] > 1.5 * width


def test_the_overview_lists_the_findings_and_the_gradients_are_plotted(tmp_path, opened):
    source = """
        model, seen = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), []
        for x in torch.randn(60, 2):
            seen.append(model(x).pow(2).sum())
            seen[-1].backward(retain_graph=True)
        raise SystemExit(3)
    """
    support.write(tmp_path, source, "train.py")
    forked.cli("grads", "--html", "report.html", "train.py", "--lr", "1", cwd=tmp_path)
    with opened(tmp_path / "report.html") as page:
        assert "train.py --lr 1" in page.title() and "train.py --lr 1" in page.inner_text("nav")
        assert "ended with status 3 after 60 steps" in page.inner_text("nav")
        page.click("nav >> text=needless-retain")
        assert is_seen(page.locator("h2", has_text="needless-retain"))
        assert page.locator(".norms polyline").count() == 2 and "1 (Linear)" in page.inner_text("#gradients")


def test_replay_marks_the_step_that_made_a_nan(tmp_path, opened):
    source = "layer = nn.Linear(2, 2)\nroot = (layer(torch.ones(2)) * 0).sqrt()\nlayer(root).sum().backward()"
    support.write(tmp_path, source)
    forked.cli("run", "--nan", "--html", "report.html", "main.py", cwd=tmp_path)
    with opened(tmp_path / "report.html") as page:
        page.focus("[type=range]")
        for _ in range(2):
            page.keyboard.press("ArrowRight")
        assert "root runs, and its gradient is" in page.inner_text("output.error")


@pytest.mark.skipif(FIREFOX is None, reason="needs Firefox on PATH")
def test_in_firefox(drawing, tmp_path):
    marionette = pytest.importorskip("marionette_driver.marionette")
    browser = marionette.Marionette(bin=FIREFOX, headless=True, port=0, gecko_log=str(tmp_path / "log"), prefs=OFFLINE)
    try:
        browser.start_session()
        browser.set_window_rect(width=1280, height=800)
        browser.navigate(drawing.as_uri())

        def find(selector):
            return browser.find_element("css selector", selector)

        def is_seen(selector):
            return browser.execute_script(f"return ({IS_SEEN})(arguments[0])", [find(selector)], sandbox=None)

        chosen = ".view .chosen"
        mouse = browser.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.click(element=find("[data-view=main] .box-2")).perform()
        assert is_seen(chosen) and is_seen(".details b") and is_seen("[type=range]")
        find("[type=search]").send_keys("h.4.mlp.1")
        assert (find(".hits").text, find(".details b").text) == ("1 of 1", "h.4.mlp.1") and is_seen(chosen)
        width = find(chosen).rect["width"]
        find("[data-do=in]").click()
        assert find(chosen).rect["width"] == pytest.approx(1.25 * width, rel=0.03)
        light = find("body").value_of_css_property("background-color")
        find("#theme").click()
        browser.refresh()
        assert find("body").value_of_css_property("background-color") != light
    finally:
        browser.cleanup()
