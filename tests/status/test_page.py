import pytest

from tests.gateway.pools import bearer, endpoint, key, key_of
from tests.lab.browser import browser, fetched, sign_in, texts
from tests.lab.processes import wait_for

TAG = "<img src=x onerror=document.title=1>"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as driver:
        yield driver


def test_it_shows_a_server_going_down_and_then_the_gateway(driver, fake, serve):
    sick = fake()
    pool = serve(endpoint("a", fake()), endpoint("b", sick))
    driver.get(pool.admin_url)
    wait_for(lambda: texts(driver, "#problems") == ["No problems"], "the page")
    assert texts(driver, ".state") == ["up", "up"]
    assert "One replica" in texts(driver, "#scope")[0]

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
