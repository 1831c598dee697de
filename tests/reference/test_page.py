"""The page, in a real browser that has no network."""

import os
import re
import subprocess
from html import unescape

import httpx
import pytest
from selenium.webdriver.common.by import By

from corral_gateway.reference.document import entries
from tests.lab.browser import browser, fetched
from tests.lab.corral import Gateway
from tests.lab.fake_ollama import FakeOllama
from tests.lab.tools import ROOT


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("page")
    with (
        FakeOllama() as server,
        Gateway(
            workdir, "--endpoint", server.url, "--no-sessions", env={"OLLAMA_AGENT_TOKEN": "a-key"}
        ) as gateway,
    ):
        yield gateway


def get(gateway, path, **headers):
    return httpx.get(gateway.url + path, headers=headers, trust_env=False, timeout=60)


def test_a_reader_finds_a_route_with_its_example_schemas_and_errors(gateway, tmp_path):
    with browser(tmp_path) as driver:
        driver.get(f"{gateway.url}/api/")
        headings = [heading.text for heading in driver.find_elements(By.TAG_NAME, "h3")]
        assert headings == [f"{e.method} {e.path}" for _, e in entries() if e.method != "HEAD"]

        driver.find_element(By.CSS_SELECTOR, "nav a[href='#post_v1_agent_run']").click()
        section = driver.find_element(By.CSS_SELECTOR, "section:target")
        assert f"curl {gateway.url}/v1/agent/run" in section.text
        assert "max_steps" in section.text
        folded = {"Response 200": "The tool calls", "Stream 200": '"delta"', "Errors": "The key is wrong"}
        for title, words in folded.items():
            assert words not in section.text
            section.find_element(By.XPATH, f"details/summary[starts-with(., '{title}')]").click()
            assert words in section.text

        assert fetched(driver) == []
        assert driver.find_element(By.TAG_NAME, "nav").value_of_css_property("position") == "fixed"
        driver.set_window_size(500, 800)
        assert driver.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("path", ["/api/", "/api", "/api/openapi.yaml"])
def test_it_needs_no_key_but_refuses_a_wrong_one(gateway, path):
    assert get(gateway, path).status_code == 200
    assert get(gateway, path, authorization="Bearer wrong").status_code == 401


def test_the_served_document_is_the_file(gateway):
    assert get(gateway, "/api/openapi.yaml").text == (ROOT / "openapi.yaml").read_text()


@pytest.mark.parametrize(
    "host", ["corral.test:8443", "[::1]:2330", "<b>x</b>", "a'b\" $(echo c);`echo d`&amp;"]
)
def test_the_host_stays_text_in_the_page_and_in_the_shell(gateway, host):
    page = get(gateway, "/api/", host=host, **{"x-forwarded-proto": "https"}).text
    [command] = re.findall(r"<pre>([^<]*/v1/health[^<]*)</pre>", page)
    script = 'curl() { printf %s "$1"; }; ' + unescape(command)
    said = subprocess.check_output(["sh", "-c", script], env={"PATH": os.environ["PATH"]}, text=True)
    assert said == f"https://{host}/v1/health"
