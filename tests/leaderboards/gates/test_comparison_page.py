"""`comparison.html` in Chromium."""

import numpy as np
import pytest

import robvib
from helpers.browser import DESKTOP_WIDTH, PHONE_WIDTH, browser, open_page  # noqa: F401
from helpers.page_records import HOSTILE_NAMES
from helpers.release_builder import EPS, ReleaseBuilder, draw_distances, weaken_images


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_the_page_plots_its_table_and_shows_names_as_text(open_page, width):  # noqa: F811
    name, distances = HOSTILE_NAMES[0], draw_distances()
    weakened, images = weaken_images(distances)
    for directory, each in (("old", distances), ("new", weakened)):
        builder = ReleaseBuilder(each, name=name).add_curve().add_attack()
        builder.records[0].arrays["file_name"] = np.array([f"{name}{i}" for i in range(200)])
        builder.save(directory)
    worst = robvib.compare("old", "new").changes.iloc[1]
    page = open_page("new/comparison.html", width)
    page.wait_for_selector("body[data-state=ready]")
    assert name in page.inner_text(".summary")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    lines = page.evaluate("document.querySelector('.plot').data.map(line => [line.x, line.y])")
    assert [y[x.index(EPS)] for x, y in lines] == pytest.approx([worst.old, worst.new])
    image_list = page.locator(".list").last
    image_list.get_by_role("button", name="Index").click()
    files = image_list.locator("td:nth-child(2)").all_text_contents()
    assert files == [f"{name}{index}" for index in images]
