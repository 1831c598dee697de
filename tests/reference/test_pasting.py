"""The page's examples name the address that its reader used, and the models that its reader may list."""

import json
import os
import re
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from html import unescape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from tests.gateway.pools import Pool, bearer, endpoint, key, key_of, route
from tests.lab.browser import browser
from tests.lab.certificates import Authority
from tests.lab.corral import Sidecar
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import free_port, wait_for

MODELS = {"an-embedder:latest": ["embedding"], "our-base:7b": ["completion"], "small:1b": ["completion"]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A gateway on TLS, and a sidecar on plain HTTP that calls it with the key of `ann`."""
    workdir, authority = tmp_path_factory.mktemp("pasting"), Authority()
    authority.write(workdir / "tls.crt", workdir / "tls.key")
    (workdir / "ca.crt").write_text(authority.pem)
    with ExitStack() as exits:
        server = exits.enter_context(FakeOllama(models=[*MODELS], capabilities=MODELS))
        manifests = [
            endpoint("a", server),
            route("team-chat", "our-base:7b", default=True),
            key("ann"),
            key("bob", models="small:1b"),
        ]
        tls = ("--tls-cert", "tls.crt", "--tls-key", "tls.key")
        pool = exits.enter_context(Pool(workdir, manifests, *tls, sessions=True))
        url, token = f"https://127.0.0.1:{pool.port}", {"OLLAMA_AGENT_TOKEN": key_of("ann")}
        sidecar = exits.enter_context(Sidecar(workdir, url, "--forward-ca", "ca.crt", env=token))
        trust = ssl.create_default_context(cadata=authority.pem)
        http = exits.enter_context(httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60))
        yield SimpleNamespace(
            url=url, sidecar=sidecar, http=http, server=server, authority=authority, workdir=workdir
        )


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as driver:
        yield driver


@contextmanager
def ingress(lab):
    """Ends TLS for the sidecar under the path /llm, and tells it nothing of that."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = lab.http.get(lab.sidecar.url + self.path.removeprefix("/llm"))
            self.send_response(reply.status_code)
            for name in reply.headers.keys() & {"content-type", "content-security-policy", "content-length"}:
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Handler) as server:
        server.socket = lab.authority.server_context().wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/llm"
        server.shutdown()


def paste(lab, command, who="ann"):
    env = {"PATH": os.environ["PATH"], "CURL_CA_BUNDLE": str(lab.workdir / "ca.crt")}
    env |= {"KEY": key_of(who)} if who else {}
    return json.loads(subprocess.check_output(["sh", "-c", command], env=env))


def example(driver, operation):
    return driver.find_element(By.CSS_SELECTOR, f"#{operation} pre").text


def served_example(page, operation):
    return unescape(re.search(f'id="{operation}".*?<pre>(.*?)</pre>', page, re.S)[1])


def test_a_reader_copies_an_example_of_a_tls_gateway_by_keyboard_and_continues_a_chat(lab, driver):
    driver.get(f"{lab.url}/api/#post_v1_chat")
    ActionChains(driver).send_keys(Keys.TAB, Keys.TAB, Keys.ENTER).perform()
    assert driver.switch_to.active_element.text == "Copied"
    box = driver.execute_script("return document.body.appendChild(document.createElement('textarea'))")
    box.send_keys(Keys.CONTROL, "v")
    copied = box.get_property("value")

    assert copied.count(f" {lab.url}/v1/chat ") == 2
    chat = lab.http.get(f"/v1/sessions/{paste(lab, copied)['session_id']}", headers=bearer("ann")).json()
    assert [message["role"] for message in chat["messages"]] == ["user", "assistant"] * 2


def test_a_reader_sees_the_pools_models_once_they_enter_a_key(lab, driver):
    def enter(text, expected):
        field = driver.find_element(By.NAME, "key")
        field.clear()
        field.send_keys(text, Keys.ENTER)
        wait_for(lambda: expected in driver.find_element(By.NAME, "result").text, "the form's result")

    driver.get(f"{lab.url}/api/")
    enter("wrong", "invalid API key")
    assert '"llama3.2"' in example(driver, "post_api_chat")
    enter(key_of("ann"), "this key's models")
    assert paste(lab, example(driver, "post_api_chat"))["model"].startswith("team-chat")
    assert paste(lab, example(driver, "post_v1_embeddings"))["model"] == "an-embedder:latest"
    assert paste(lab, example(driver, "get_v1_models_model"))["id"].startswith("team-chat")
    assert '"source": "our-base:7b"' in example(driver, "post_api_copy")
    assert '"model": "llama3.2"' in example(driver, "post_api_pull")


def test_the_pages_own_address_wins_over_what_a_proxy_tells(lab, driver):
    with ingress(lab) as url:
        for page in (f"{url}/api/", f"{url}/k/{key_of('ann')}/api"):
            driver.get(page)
            command = example(driver, "get_api_tags")
            assert command.startswith(f"curl {url}/api/tags ")
            assert (
                driver.find_element(By.ID, "specification").get_property("href") == f"{url}/api/openapi.yaml"
            )
        assert len(paste(lab, command)["models"]) == len(MODELS) + 1


def test_with_no_script_the_examples_of_a_gateway_and_of_its_sidecar_work(lab):
    for url, headers, who in ((lab.url, bearer("bob"), "bob"), (lab.sidecar.url, {}, None)):
        command = served_example(lab.http.get(f"{url}/api/", headers=headers).text, "post_api_chat")
        assert command.startswith(f"curl {url}/api/chat ")
        assert paste(lab, command, who)["done"]


def test_nobody_sees_a_model_that_they_could_not_list(lab):
    def seen(**options):
        reply = lab.http.get("/api/", **options).raise_for_status()
        assert reply.headers["cache-control"] == "no-store"
        return {name for name in (*MODELS, "team-chat") if name in reply.text}

    assert seen(headers=bearer("ann")) == {"an-embedder:latest", "our-base:7b", "team-chat"}
    assert seen(headers=bearer("bob")) == {"small:1b"}
    assert seen() == set()
