"""`report.html` in Chromium: its numbers equal the tables', and its controls work."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers.browser import DESKTOP_WIDTH, PHONE_WIDTH, browser, open_page  # noqa: F401
from helpers.page_records import HOSTILE_NAMES, get_file_name, sample_distances, save_model
from helpers.record_builder import RecordBuilder
from robvib.leaderboards.publish import publish_results

PUBLISHED = Path(__file__).parents[2] / "leaderboards"
NAMES = [*HOSTILE_NAMES, *(f"model {index}" for index in range(46))]
MASKED_NAME = NAMES[-1]
# For each row, the distances of each seed. The first rows are the most robust, and have 3 seeds.
DISTANCES = {
    name: [
        sample_distances(0.3 - index / 200, 200, 3 * index + s)
        for s in range(3 if index < 4 else 1)
    ]
    for index, name in enumerate(NAMES)
}
READ_LINES = """figure => {
    const names = [...figure.querySelectorAll(".line .name")].map(name => name.textContent);
    const lines = figure.querySelector(".plot").data.filter(trace => trace.hoverinfo !== "skip");
    return lines.map(trace => [names[trace.meta], trace.x, trace.y]);
}"""
READ_READOUT = """rows => rows.map(row =>
    [".name", ".value", ".interval", ".remark"].map(part => row.querySelector(part).textContent))"""
FIND_CLIPPED = """elements => elements.filter(element => {
    const box = element.getBoundingClientRect(), container = element.closest(".scroll");
    const limit = Math.min(innerWidth, container.getBoundingClientRect().right);
    return box.left < 0 || box.right > limit + 1;
}).map(element => element.textContent)"""


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("hostile")):
        for name, seeds in DISTANCES.items():
            for seed, distances in enumerate(seeds):
                builder = save_model(name, distances, seed, ["masked"] * (name == MASKED_NAME))
                for eps in (0.1, 0.2) if name in HOSTILE_NAMES else ():
                    builder.attack("fgsm", 200, eps)
        publish_results(Path("r"))
    return directory / "r" / "report.html"


@pytest.fixture
def open_report(open_page):  # noqa: F811
    def open_report(path, width=DESKTOP_WIDTH):
        page = open_page(path, width)
        page.wait_for_selector("body[data-state=ready]")
        return page

    return open_report


def publish_copy(name, directory):
    Path(directory).mkdir()
    shutil.copy(PUBLISHED / name / "records.zip", directory)
    publish_results(Path(directory))
    return Path(directory)


def read_numbers(path):
    """The first number of each cell, by row name and column."""
    table = pd.read_csv(path, dtype=str).set_index("Method")
    return table.apply(lambda column: column.str.extract(r"^([\d.]+)")[0].astype(float))


def read_lines(page, stem):
    lines = page.locator(f"figure[data-stem='{stem}']").evaluate(READ_LINES)
    return {name: (np.array(x), np.array(y)) for name, x, y in lines}


def read_budget(page, text=None):
    """By row name, the value, interval and remark, after typing `text` as the budget."""
    if text is not None:
        page.locator(".budget [type=text]").fill(text)
    rows = page.locator(".readout tbody tr").evaluate_all(READ_READOUT)
    return {name: tuple(cells) for name, *cells in rows}


def count_drawn_lines(page):
    return page.locator(".explorer .scatterlayer .js-line[style*='stroke-width: 2px']").count()


def test_plotted_points_and_typed_budgets_equal_the_published_tables(open_report):
    directory = publish_copy("ref-vib-mnist", "plain")
    page = open_report(directory / "report.html")
    for attack in ("fgsm", "pgd", "worst"):
        table = read_numbers(directory / f"mnist_{attack}.csv")
        epsilons = [0, *(float(column.removeprefix("eps=")) for column in table.columns[1:])]
        lines = read_lines(page, f"mnist_{attack}")
        assert lines.keys() == set(table.index) and len(epsilons) == 7
        for name, (x, y) in lines.items():
            # The grid of a stochastic model differs from the table's budgets.
            is_shared = np.isin(epsilons, x)
            assert is_shared.all() or (attack == "worst" and "VIB-R" in name)
            assert attack == "worst" or len(x) == len(epsilons)
            actual = y[np.isin(x, epsilons)]
            assert actual == pytest.approx(table.loc[name][is_shared].to_numpy(), abs=0.0051)
    assert read_lines(page, "mnist_fgsm")["VIB-M(REF+FGSM)"][1][[2, -1]].tolist() == [96.4, 98.6]
    assert read_budget(page, "0.12")["VIB-M(REF)"][::2] == ("69.70", "†")
    assert read_budget(page, "0.3")["VIB-M(REF+PGD)"] == ("46.90", "43.82 to 50.00", "")
    steps = pd.read_csv(directory / "mnist_worst_curves.csv", dtype=str)
    for step in steps.sample(12, random_state=0).itertuples():
        expected = step.Worst, f"{step.Low} to {step.High}"
        assert read_budget(page, step.eps)[step.Method][:2] == expected


def test_metric_plots_pass_through_their_tables_cells(open_report):
    directory = publish_copy("stf-bnn-fashion-mnist", "r")
    page = open_report(directory / "report.html")
    table = read_numbers(directory / "fashion_mnist_membership.csv")
    lines = read_lines(page, "fashion_mnist_membership")
    assert lines.keys() == set(table.index)
    for rate, label in ((0.001, "0.1%"), (0.01, "1%")):
        (column,) = (c for c in table.columns if f" {label}" in c and not c.endswith("CI"))
        actual = {name: 100 * y[x == rate].item() for name, (x, y) in lines.items()}
        assert actual == pytest.approx(table[column].to_dict(), abs=0.0051)
    assert not page.locator(".cards :is(th, td)").evaluate_all(FIND_CLIPPED)


def test_a_sweep_is_never_interpolated_or_extrapolated(open_report):
    RecordBuilder("swept").attack("audit", 80, 0.1).attack("audit", 40).attack("fgsm", 70, 0.3)
    RecordBuilder("crashed").attack("audit", 0, error="out of memory")
    publish_results(Path("r"))
    page = open_report("r/report.html")
    assert read_budget(page)["crashed"][0] == "failed"
    assert read_budget(page, "0.1")["swept"][::2] == ("80.00", "")
    assert read_budget(page, "0.11")["swept"][::2] == ("40.00", "as at 0.2")
    assert read_budget(page, "0.3")["swept"][::2] == ("40.00", "weakly_evaluated")
    assert {value for value, *_ in read_budget(page, "0.25").values()} == {"not measured"}


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_controls_work_with_50_rows_and_hostile_names(open_report, hostile_page, width):
    page = open_report(hostile_page, width)
    explorer, slider = page.locator(".explorer"), page.locator(".budget [type=range]")

    def activate(locator):
        # After a click, the emulated mouse would stay on the page and end a tap's tooltip.
        (locator.tap if width == PHONE_WIDTH else locator.click)()

    def assert_readout(eps):
        expected = {name: 100 * np.mean(np.array(d) > eps) for name, d in DISTANCES.items()}
        actual = {name: cells[0] for name, cells in read_budget(page).items()}
        assert actual == {name: f"{value:.2f}" for name, value in expected.items()}

    assert_readout(0.2)
    for text, eps in (("0", 0), ("31/255", 31 / 255), (" .1234 ", 0.1234), ("1", 1), ("0.2", 0.2)):
        read_budget(page, text)
        assert_readout(eps)
    slider.press("ArrowLeft")
    eps = float(page.locator(".budget [type=text]").input_value())
    assert 0.19 <= eps < 0.2
    assert_readout(eps)
    assert explorer.locator(".plot").evaluate("plot => plot.layout.shapes[0].x0") == eps
    for text in ("", "abc", "-1", "1/0", "1/2/3"):
        assert {value for value, *_ in read_budget(page, text).values()} == {""}
    assert "such as" in explorer.locator("[role=status]").inner_text()
    assert explorer.locator(".line", has_text=MASKED_NAME).inner_text().endswith("no rank masked")

    assert count_drawn_lines(page) == len(NAMES)
    explorer.locator(".show-all input").press("Space")
    assert count_drawn_lines(page) == 0
    activate(explorer.locator(".line", has_text=HOSTILE_NAMES[0]))
    assert count_drawn_lines(page) == 1 == explorer.locator(".js-fill[d]").count()

    fgsm = page.locator("figure[data-stem=toy_fgsm]")
    activate(fgsm.locator(".show-all"))
    activate(fgsm.locator(".line", has_text=HOSTILE_NAMES[0]))
    point = fgsm.locator(".point").last
    (point.tap if width == PHONE_WIDTH else point.hover)(force=True)
    fgsm.locator(".tooltip").wait_for()
    name, value, budget = fgsm.locator(".tooltip > *").all_inner_texts()
    assert name.startswith(HOSTILE_NAMES[0]) and budget.endswith(": 0.2")
    assert value == "accuracy (%): 100.00"

    board = page.locator(".leaderboard table").first
    orders = []
    for _ in range(2):
        board.locator("[data-column=Worst] button").press("Enter")
        cells = board.locator("td[data-column=Worst] .value").all_inner_texts()
        orders.append([float(cell.split()[0]) for cell in cells])
    assert orders[0] == sorted(orders[0]) == orders[1][::-1] != orders[1]
    assert sorted(board.locator("tbody .name").all_text_contents()) == sorted(NAMES)
    assert not page.locator(".leaderboard :is(th, td, .flag)").evaluate_all(FIND_CLIPPED)

    gallery = page.locator("details.model", has_text=HOSTILE_NAMES[0]).locator(".example").first
    distances = DISTANCES[HOSTILE_NAMES[0]][0]
    index = np.argmin(np.where(distances > 0, distances, np.inf))
    classes = f"{HOSTILE_NAMES[index % 4]} → {HOSTILE_NAMES[(index + 1) % 4]}"
    actual = gallery.locator(".source, .classes, .distance").all_text_contents()
    assert actual == [get_file_name(index), classes, f"{distances[index]:.3g}"]
    sizes = gallery.locator("img").evaluate_all("all => all.map(i => [i.naturalWidth, i.width])")
    assert len(sizes) == 3 and all(natural == 8 and shown >= 100 for natural, shown in sizes)

    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not page.locator("[onerror], a[href=x], :is(.name, .value, .classes, .source) *").count()
    activate(page.locator("nav a", has_text="Weakest images"))
    assert abs(page.locator("#images-1").bounding_box()["y"]) < 50


def test_the_printed_leaderboard_is_whole(open_report, hostile_page):
    page = open_report(hostile_page)
    page.emulate_media(media="print")
    # An A4 sheet without its margins.
    page.set_viewport_size({"width": 718, "height": 1000})
    assert page.locator(".leaderboard thead").first.is_visible()
    assert not page.locator(".leaderboard :is(th, td)").evaluate_all(FIND_CLIPPED)
