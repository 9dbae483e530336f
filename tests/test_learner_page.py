import http.client
import json
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import psutil
import pytest
from conftest import started
from learners import TINY_FLAGS, learner_command, put
from playwright.sync_api import expect

from bench.morning import chromium

MARKUP = "<img src=x onerror=alert(1)> 猫 <b>&amp;</b>\n"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A learner that has read nothing but markup."""
    folder = put(tmp_path_factory.mktemp("served"), {"a.txt": "".join(f"{n} {MARKUP}" for n in range(500)).encode()})
    learner_command("read", folder / "a.txt", "--weights", folder / "w", "--save", "--seed=0", *TINY_FLAGS)
    with started("learner", "serve", "--weights", folder / "w", "--port=0", stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().split()[-1], folder / "w", process.pid
        process.terminate()
        assert process.wait(20) == 0


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def ask(link, body=b'{"length": 3}', method="POST", path="/write", **headers):
    address = urlsplit(link)
    connection = http.client.HTTPConnection(address.netloc, timeout=20)
    connection.request(method, path, body, {"Authorization": f"Bearer {address.fragment}"} | headers)
    return (response := connection.getresponse()).status, response.read().decode()


def test_the_page_streams_text_and_shows_each_bytes_depth_and_experts(served, browser):
    (link, weights, _), page, problems = served, browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.goto(link)
    for field, value in {"#prompt": "<i>7 <img", "#length": "90", "#temperature": "0"}.items():
        page.fill(field, value)
    page.click("#write")
    expect(page.locator("#status")).to_contain_text("90 bytes", timeout=30_000)
    wanted = learner_command("write", "<i>7 <img", "--weights", weights, "--bytes=90").stdout
    assert page.text_content("#text") + "\n" == wanted and "onerror" in wanted and "猫" in wanted
    assert page.locator("#text img, #text i").count() == 0 and not problems

    first = json.loads(ask(link, json.dumps({"prompt": "<i>7 <img", "length": 1}))[1].splitlines()[1])
    page.locator("#text span").first.hover()
    assert page.locator("#experts .taken td").all_inner_texts() == [str(id) for ids in first["experts"] for id in ids]
    assert page.locator("#experts .skipped").count() == 3 - len(first["experts"])
    page.locator("#text span", has_text="猫").first.hover()
    assert page.locator("#experts tbody").count() == 3

    page.fill("#length", "20000")
    page.click("#write")
    expect(page.locator("#text span").nth(100)).to_be_attached(timeout=30_000)
    page.click("#stop")
    expect(page.locator("#write")).to_be_enabled()
    assert page.locator("#text span").count() < 15_000

    page.goto(link.partition("#")[0])
    page.click("#write")
    expect(page.locator("#status")).to_contain_text("Open the whole link")


def test_another_site_cannot_drive_or_frame_it_even_with_the_key(served, browser, tmp_path):
    link, handler = served[0], partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        attempt = (
            """async ([url, init]) => fetch(url, {method: "POST", body: "{}", ...init}).then(r => r.type, String)"""
        )
        url, key = link.replace("#", "write#").split("#")
        assert "Failed to fetch" in page.evaluate(attempt, [url, {"headers": {"Authorization": f"Bearer {key}"}}])
        with page.expect_response(url) as answer:
            page.evaluate(attempt, [url, {"mode": "no-cors"}])
        assert answer.value.status == 403
        page.set_content(f'<iframe src="{link}"></iframe>')
        assert page.frames[1].locator("#write").count() == 0
        other.shutdown()


def test_it_listens_on_loopback_and_refuses_what_is_not_its_own(served):
    link, _, pid = served
    listening = [each.laddr.ip for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert ask(link)[0] == 200 and len(ask(link)[1].splitlines()) == 4
    for headers in ({"Authorization": "Bearer é"}, {"Host": "rebound.example"}, {"Origin": "http://other.example"}):
        assert ask(link, **headers)[0] == 403
    assert ask(link, None, "GET", "/../server.py")[0] == 404
    assert ask(link, b'{"length": 20001}') == (400, "length: Input should be less than or equal to 20000")
    assert ask(link, b"[" * 9999)[0] == 400
    assert ask(link, b"", **{"Content-Length": str(2**20 + 1)})[0] == 413
