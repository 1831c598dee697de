"""The status page's Usage view, in a real browser."""

import csv
from datetime import datetime, timedelta

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from tests.gateway.pools import bearer, endpoint, key_of
from tests.lab.browser import browser, sign_in, texts
from tests.lab.processes import wait_for
from tests.usage.seeded import FORMULA, MARKUP, ZONE, seeded_pool


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("view")


@pytest.fixture(scope="module")
def pool(workdir):
    with seeded_pool(workdir) as pool:
        yield pool


@pytest.fixture(scope="module")
def driver(workdir, pool):
    with browser(workdir) as driver:
        driver.get(pool.admin_url)
        sign_in(driver, key_of("boss"))
        yield driver


@pytest.fixture
def view(driver, pool):
    driver.get("about:blank")
    driver.get(pool.admin_url)
    driver.find_element("link text", "Usage").send_keys(Keys.ENTER)
    wait_for(lambda: texts(driver, "#usage-totals"), "the view")
    return driver


def choose(driver, first, last):
    """By script, as the order in which a date is typed depends on the locale."""
    script = """
        const [first, last] = ["usage-from", "usage-to"].map((id) => document.getElementById(id));
        [first.value, last.value] = arguments;
        last.dispatchEvent(new Event("change", { bubbles: true }));"""
    driver.execute_script(script, first, last)


def wait_for_range(driver, first, last):
    wait_for(lambda: f"{first} to {last}" in "".join(texts(driver, "#usage-totals")), "the range")


def rows(driver, field):
    return [row.split() for row in texts(driver, f"#usage-by-{field} tr")[1:]]


def test_it_shows_a_range_by_day_and_by_each_field_and_exports_it(view, pool, workdir):
    today = datetime.now(ZONE).date()
    wait_for_range(view, today - timedelta(days=29), today)
    pool.chat(headers=bearer("app")).raise_for_status()
    wait_for(lambda: pool.http.get(f"{pool.admin_url}/usage", headers=bearer("boss")).json()["rows"], "usage")
    Select(view.find_element("id", "usage-range")).select_by_visible_text("Today")
    wait_for_range(view, today, today)
    assert [(row[0], row[-1]) for row in rows(view, "key")] == [("app", "14"), ("Total", "14")]
    choose(view, "2025-03-01", "")
    wait_for_range(view, "2025-03-01", today)

    choose(view, "2025-03-01", "2025-03-03")
    wait_for_range(view, "2025-03-01", "2025-03-03")
    assert texts(view, "#usage-totals strong") == ["3", "660", "600", "60"]
    days = view.find_elements("css selector", "#usage-requests .days > div")
    assert [day.get_attribute("title") for day in days] == [
        f"2025-03-0{day}: {requests} requests" for day, requests in [(1, 2), (2, 1), (3, 0)]
    ]
    high, half, none = (day.find_element("tag name", "span").rect["height"] for day in days)
    assert (high, none) == (pytest.approx(2 * half, abs=1), 0) and half > 10
    for field, name in {"key": "webui", "team": "lab", "model": "m:latest", "endpoint": "a"}.items():
        assert rows(view, field) == [[first, "3", "600", "60", "660"] for first in (name, "Total")]
    assert [row[0] for row in rows(view, "day")] == ["2025-03-02", "2025-03-01", "Total"]
    assert texts(view, "#usage-by-user bdi") == [FORMULA, MARKUP.replace("\u202e", ""), "ann"]
    assert not view.find_elements("tag name", "img")
    assert texts(view, "#usage-unused li") == ["big:latest", "idle:latest"]

    view.find_element("css selector", "#usage-by-user button").send_keys(Keys.ENTER)

    def exported():
        files = workdir.glob("**/usage_user-key_2025-03-01_2025-03-03.csv")
        return [row["user"] for file in files for row in csv.DictReader(file.read_text().splitlines())]

    assert {f"'{FORMULA}", "ann"} < set(wait_for(exported, "the download"))


def test_on_a_phone_a_long_table_is_bounded_fits_and_scrolls_by_keyboard(view):
    view.set_window_size(500, 800)  # the narrowest that Firefox allows
    view.execute_script("document.body.style.width = '360px'")
    choose(view, "2025-03-01", "2025-05-01")
    wait_for_range(view, "2025-03-01", "2025-05-01")
    *people, rest, total = rows(view, "user")
    assert (len(people), rest[:3], total[:2]) == (50, ["1,054", "more", "1,054"], ["Total", "1,104"])
    assert people[0] == ["none", "old", "1", "1,358,024,679"]
    overflowing = """return [...document.querySelectorAll("body, #usage-view :is(section, .scroll)")]
        .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id || node.ariaLabel)"""
    assert view.execute_script(overflowing) == []

    view.execute_script("document.querySelector('#usage-by-user button').focus()")
    ActionChains(view).send_keys(Keys.TAB, Keys.END).perform()
    wait_for(lambda: view.execute_script("return document.activeElement.scrollTop"), "the table to scroll")
    view.set_window_size(1280, 900)


def test_it_says_why_it_has_nothing_to_show(view, fake, serve):
    choose(view, "2025-03-02", "2025-03-01")
    assert "the range is empty" in wait_for(lambda: texts(view, "#usage-notice"), "the notice")[0]
    assert texts(view, "#usage-totals, #lost") == []
    choose(view, "2025-03-02", "2025-03-02")
    wait_for_range(view, "2025-03-02", "2025-03-02")
    assert texts(view, "#usage-notice") == []

    view.get(f"{serve(endpoint('a', fake())).admin_url}/#usage")
    assert "keeps no usage" in wait_for(lambda: texts(view, "#usage-notice"), "the notice")[0]
