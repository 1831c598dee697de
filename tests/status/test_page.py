import asyncio
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from aiohttp import web
from selenium.webdriver import Keys

from tests.gateway.pools import bearer, endpoint, key, key_of
from tests.lab.browser import browser, fetched, phone, sign_in, texts
from tests.lab.fake_ollama import PROMPT_TOKENS, Script
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey

TAG = "<img src=x onerror=document.title=1>"
M = ["m:latest"]
NONE = "\N{EN DASH}"
BOSS = key("boss", admin="true")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as driver:
        yield driver


def rows(driver, section):
    """Each row of a section's table, as its cells' words by the column's heading."""
    script = """
        const [names, ...rows] = [...document.querySelectorAll(`#${arguments[0]} tr`)]
            .map(row => [...row.cells].map(cell => cell.innerText.trim().replace(/\\s+/g, " ")));
        return rows.map(row => Object.fromEntries(row.map((text, index) => [names[index], text])));
    """
    return driver.execute_script(script, section)


def milliseconds(text):
    number, unit = text.split()
    return float(number) * (1 if unit == "ms" else 1000)


def find(driver, text):
    field = driver.find_element("id", "filter")
    field.send_keys(Keys.CONTROL, "a")
    field.send_keys(Keys.DELETE, text)


def select(driver, selector):
    driver.execute_script("getSelection().selectAllChildren(document.querySelector(arguments[0]))", selector)


@contextmanager
def hanging(server):
    """Gives a function that starts a call in a thread. Streams stay open until the block ends."""
    gate = threading.Event()
    server.script = Script(gate=gate)
    with ThreadPoolExecutor() as threads:
        try:
            yield threads.submit
        finally:
            gate.set()


def test_it_shows_a_server_going_down_and_then_the_gateway(driver, fake, serve):
    sick = fake()
    pool = serve(endpoint("a", fake()), endpoint("b", sick))
    driver.get(pool.admin_url)
    wait_for(lambda: texts(driver, "#problems") == ["No problems"], "the page")
    assert texts(driver, ".state") == ["up", "up"]
    assert "The whole pool: 1 replica" in texts(driver, "#scope")[0]

    select(driver, ".server:last-child strong")  # which must not stop the updates
    sick.stop()
    wait_for(lambda: texts(driver, ".state") == ["down", "up"], "the server to show as down")
    assert texts(driver, "#problems li")[0].startswith(f"b/127.0.0.1:{sick.port} is down")
    assert (driver.title, texts(driver, "#lost")) == ("(1) Corral", [])

    pool.kill()
    assert "does not answer" in wait_for(lambda: texts(driver, "#lost"), "the warning")[0]
    pool.start()
    wait_for(lambda: not texts(driver, "#lost"), "the warning to go")
    assert set(fetched(driver)) == {f"{pool.admin_url}/status"}


def test_it_shows_what_is_declared_and_what_is_learned(driver, fake, serve):
    given, other = fake(loaded=["m:latest"]), fake(loaded=["m:latest"])
    pool = serve(endpoint("a", given, parallel=3, maxLoadedModels=2), endpoint("b", other, parallel=None))
    driver.get(pool.admin_url)
    wait_for(lambda: len([*filter(None, texts(driver, ".learned"))]) == 2, "the page")
    assert [text.strip() for text in texts(driver, ".source")] == ["declared", "learned"]
    assert texts(driver, ".learned")[0].endswith("%, prompts kept 3")
    assert texts(driver, ".fit") == ["models that fit: 2 declared"]


def test_it_shows_which_server_lacks_a_model_only_while_one_does(driver, fake, serve):
    late = fake(models=[])
    pool = serve(endpoint("a", fake()), endpoint("late", late))
    driver.get(pool.admin_url)
    row = ["m:latest", f"late/127.0.0.1:{late.port}", "ollama pull m:latest"]
    wait_for(lambda: texts(driver, "#gaps td") == row, "the gap")
    pool.change(endpoint("a", fake()))
    wait_for(lambda: not texts(driver, "#gaps"), "the section to go")


def test_a_model_named_like_a_tag_stays_text(driver, listing, serve):
    server = listing(TAG)
    pool = serve(endpoint("a", server, protocol="OpenAI"))
    assert pool.chat(TAG, "/v1/chat/completions").status_code == 200
    driver.get(pool.admin_url)
    wait_for(lambda: texts(driver, "#latest td"), "the request")
    assert TAG in texts(driver, ".model")[0]
    assert TAG in texts(driver, "#latest")[0]
    server.stop()
    wait_for(lambda: TAG in texts(driver, "#problems")[0], "the model among the problems")
    assert driver.execute_script("return document.images.length") == 0


def test_the_name_that_got_a_404_is_shown_as_text(driver, fake, serve):
    pool, name = serve(endpoint("a", fake())), "<img>://host/team/absent"
    assert pool.chat(name).status_code == 404
    driver.get(pool.admin_url)
    wait_for(lambda: name in texts(driver, "#latest td"), "the request")
    assert driver.execute_script("return document.images.length") == 0


def test_the_key_form_says_what_is_wrong_and_returns_when_the_key_is_revoked(driver, fake, serve):
    others = [endpoint("a", fake()), key("ann"), key("old", admin="true", expires="2020-01-01T00:00:00Z")]
    pool = serve(*others, key("boss", admin="true"))
    pool.chat(headers=bearer("boss"))
    driver.get(pool.admin_url)
    for name, problem in [("wröng✓", "does not know"), ("ann", "not an admin"), ("old", "expired at 2020")]:
        sign_in(driver, key_of(name))
        wait_for(lambda: problem in texts(driver, "#key-problem")[0], problem)  # noqa: B023
    sign_in(driver, key_of("boss"))
    wait_for(lambda: "boss" in texts(driver, "#callers td"), "the caller")
    driver.refresh()
    wait_for(lambda: "boss" in texts(driver, "#callers td"), "the tab to keep the key")
    elsewhere = driver.execute_script("return JSON.stringify([localStorage, document.cookie, location.href])")
    assert key_of("boss") not in driver.page_source + str(fetched(driver)) + elsewhere

    driver.find_element("id", "sign-out").click()
    sign_in(driver, key_of("boss"))
    wait_for(lambda: texts(driver, "#callers td"), "the page")
    pool.change(*others)
    wait_for(lambda: texts(driver, "#key-problem") == ["This key has been revoked."], "the form")
    assert texts(driver, "main, #lost") == []
    assert driver.execute_script("return sessionStorage.length") == 0


def test_fifty_servers_fit_on_a_screen_with_the_sick_one_first(driver, fake, serve):
    sound, sick = fake(loaded=["m:latest"]), fake()
    pool = serve(*(endpoint(f"gpu-{n}", f"{sound.url}/{n}") for n in range(49)), endpoint("last", sick))
    sick.stop()
    driver.get(pool.admin_url)
    wait_for(lambda: texts(driver, ".state") == ["down"] + ["up"] * 49, "all the servers")
    assert driver.execute_script(
        "return document.getElementById('servers').offsetHeight < innerHeight"
        " && document.body.scrollWidth <= innerWidth"
    )


def test_the_filter_finds_a_request_that_has_left_the_list(driver, fake, serve, status):
    server = fake(models=[*M, "rare:latest"])
    pool = serve(endpoint("a", server), BOSS, key("portal", userHeader="X-User"))
    headers = bearer("portal") | {"X-User": TAG, "X-Request-Id": "job-7"}
    wanted = pool.chat("rare", headers=headers).headers["x-request-id"]
    absent = pool.chat("absent", headers=bearer("boss")).headers["x-request-id"]
    for _ in range(100):
        newest = pool.chat(headers=bearer("boss")).headers["x-request-id"]
    driver.get(pool.admin_url)
    sign_in(driver, key_of("boss"))
    listed = wait_for(lambda: texts(driver, "#latest .id"), "the requests")
    assert (len(listed), listed[0], wanted in listed) == (100, newest, False)

    # Each search has another result than the one before.
    for text in (wanted, "404", "job-7", "nobody", "portal", "absent", "onerror", "boss 4xx", "rare"):
        expected = [] if text == "nobody" else [absent] if text in ("404", "absent", "boss 4xx") else [wanted]
        find(driver, text)
        wait_for(lambda: texts(driver, "#latest .id") == expected, text)  # noqa: B023
    assert texts(driver, "#latest .client-id, #latest .person") == ["job-7", TAG]
    assert driver.execute_script("return document.images.length") == 0
    shown = status("--admin-url", pool.admin_url, "--admin-key", key_of("boss"), "--find", "job-7").stdout
    latest = shown.partition("Latest requests")[2]
    assert (wanted in latest, newest in latest) == (True, False)

    select(driver, "#latest .id")
    wait_for(lambda: "paused" in texts(driver, "#latest h2")[0], "the pause")
    again = pool.chat("rare", headers=bearer("boss")).headers["x-request-id"]
    wait_for(lambda: rows(driver, "callers")[0]["Requests"] == "102", "the other sections to go on")
    assert driver.execute_script("return getSelection().toString()") == wanted
    driver.execute_script("getSelection().removeAllRanges()")
    wait_for(lambda: texts(driver, "#latest .id") == [again, wanted], "the list to go on")
    assert texts(driver, ".paused") == []


def test_it_shows_why_a_request_was_slow_or_failed_and_what_runs_now_until_the_end(driver, fake, serve):
    async def embed_after_a_load(request):
        if request.path != "/api/embed":
            return None
        await asyncio.sleep(0.2)
        return web.json_response({"embeddings": [[1.0]], "load_duration": 50_000_000})

    server = fake(loaded=M, script=Script(delay=0.2), intercept=embed_after_a_load)
    broken = fake(models=["frail:latest"], script=Script(status=500, error="SECRET"))
    pool = serve(endpoint("a", server), endpoint("b", broken))
    pool.http.post("/api/embed", json={"model": "m", "input": "x"}).raise_for_status()
    pool.chat(path="/v1/chat/completions").raise_for_status()
    assert pool.chat("frail").status_code == 500
    driver.get(pool.admin_url)
    failed, plain, embedding = wait_for(lambda: rows(driver, "latest"), "the requests")
    assert (embedding["Load"], milliseconds(embedding["Prompt"]) >= 140) == ("50 ms", True)
    assert milliseconds(plain["On server"]) >= 190
    assert failed["Status"] == "500 server error"
    assert "SECRET" not in driver.page_source

    with hanging(server) as later:
        calls = [later(pool.chat, stream=True) for _ in range(2)]
        expected = [("running", f"a/127.0.0.1:{server.port}"), ("waiting", NONE)]
        wait_for(
            lambda: sorted((row["Doing"], row["Server"]) for row in rows(driver, "running")) == expected,
            "one request on the server, and one behind it",
        )
        age = milliseconds(rows(driver, "running")[0]["Age"])
        os.kill(pool.pid, signal.SIGTERM)
        wait_for(lambda: texts(driver, "#problems li")[0] == "Shutting down", "the shutdown")
        assert milliseconds(rows(driver, "running")[0]["Age"]) > age
        listed = texts(driver, "#running .id")
    assert {call.result().headers["x-request-id"] for call in calls} == {*listed}


def test_a_phone_shows_whole_numbers_and_keeps_its_place_and_focus(driver, fake, serve, status):
    name = "a-very-long-name-" * 6 + "of-a-key"
    server = fake(loaded=M, script=Script(tokens=429 - PROMPT_TOKENS))
    pool = serve(endpoint("a", server), BOSS, key(name))
    pool.chat(headers=bearer(name))
    for _ in range(20):
        pool.chat("absent", headers=bearer("boss"))
    shown = status("--admin-url", pool.admin_url, "--admin-key", key_of("boss"), COLUMNS="40").stdout
    assert ["429", "1", "0"] in [line.split()[1:] for line in shown.splitlines()]
    assert len(re.findall(r"(?m)Total [\d.]+m?s *$", shown.partition("Latest")[2])) == 10

    is_cut = """
        return [...document.querySelectorAll("body, section, .scroll, td")]
            .some(n => n.scrollWidth > n.clientWidth)
    """
    driver.get(pool.admin_url)
    sign_in(driver, key_of("boss"))
    assert wait_for(lambda: rows(driver, "callers"), "the callers")[0]["Tokens"] == "429"
    assert not driver.execute_script(is_cut)
    with phone(driver):
        assert texts(driver, "#latest th") == ["Id", "Caller", "Status", "Total"]
        assert not driver.execute_script(is_cut)
        driver.find_element("id", "filter").send_keys(Keys.TAB)
        table = driver.find_element("css selector", "#latest .scroll")
        assert driver.switch_to.active_element == table
        driver.execute_script("arguments[0].scrollTop = 200", table)
        pool.chat(headers=bearer("boss"))
        wait_for(lambda: len(rows(driver, "latest")) == 22, "a refresh")
        assert (driver.switch_to.active_element, table.get_property("scrollTop")) == (table, 200)


def test_each_replica_shows_the_whole_pool_and_says_when_it_cannot(driver, fake, serve, tmp_path):
    def wait_for_scope(words):
        wait_for(lambda: words in "".join(texts(driver, "#scope")), words)

    server = fake(loaded=M)
    with Valkey(tmp_path) as valkey, valkey.client() as client:
        manifests = endpoint("a", server), BOSS, key("ann")
        first, second = (serve(*manifests, args=["--valkey", valkey.url]) for _ in range(2))
        first.chat(headers=bearer("ann"))
        wanted = second.chat(headers=bearer("ann")).headers["x-request-id"]
        assert "cmdstat_eval" not in client.info("commandstats")  # nobody has looked yet
        driver.get(first.admin_url)
        sign_in(driver, key_of("boss"))
        wait_for(lambda: [row["Requests"] for row in rows(driver, "callers")] == ["2"], "both requests")
        find(driver, wanted)
        wait_for(lambda: texts(driver, "#latest .id") == [wanted], "the other replica's request")
        wait_for_scope("The whole pool: 2 replicas")

        # A replica that takes no questions, as one of an earlier release.
        client.zadd("corral:gateways", {"0" * 28: 2**40})
        find(driver, "")
        wait_for_scope("2 of 3 replicas answered")
        with hanging(server) as later:
            later(second.chat, headers=bearer("ann"), stream=True)
            wait_for(lambda: rows(driver, "running"), "the other replica's open request")
            os.kill(second.pid, signal.SIGTERM)
            stopping = f":{second.port}: Shutting down"
            wait_for(lambda: stopping in texts(driver, "#problems")[0], "the other replica's problem")
    wait_for_scope("Only this replica is shown: Valkey is away")
