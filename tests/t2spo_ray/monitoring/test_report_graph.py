"""The report's graph and its chart of values, in Chromium and in Firefox."""

import shutil
import sys
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

from t2spo_ray.monitoring.report import write_report
from tests.reports import acting, configured, record, walks

pytestmark = pytest.mark.slow

FIREFOX = Path(sys.prefix, "firefox/bin")
"""Where .ci/run puts Firefox and geckodriver."""
FAULTS = """
const faults = [];
const svg = document.querySelector("#graph svg");
const boxes = [...svg.querySelectorAll("rect")].map((rect) => rect.getBBox());
const inside = ({ x, y }, box) => x > box.x + 0.5 && x < box.x + box.width - 0.5 && y > box.y && y < box.y + box.height;
for (const path of svg.querySelectorAll("g > path, .cut")) {
  for (let at = 0; at < path.getTotalLength(); at += 4) {
    const point = path.getPointAtLength(at);
    if (boxes.some((box) => inside(point, box))) faults.push(`a line crosses a box at ${point.x}, ${point.y}`);
  }
}
for (const part of svg.querySelectorAll("[data-opens]")) {
  const rect = part.querySelector("rect");
  rect.scrollIntoView({ block: "center", inline: "center" });
  const { x, y, width, height } = rect.getBoundingClientRect();
  const hit = document.elementFromPoint(x + width / 2, y + height / 2);
  if (hit.closest("[data-opens]") !== part) faults.push(`${part.ariaLabel} is covered`);
  hit.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  const opened = document.querySelector(".step.chosen");
  const words = [...part.querySelectorAll("text")].map((text) => text.textContent.replace("…", ""));
  const reply = opened.querySelector(".reply").textContent;
  const isOwn = !part.matches(".edge") || words.every((each) => reply.includes(each));
  if (opened.dataset.step !== part.dataset.opens || !isOwn) faults.push(`${part.ariaLabel} opens another step`);
}
return [faults, svg.querySelectorAll(".edge").length];
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    """The drivers are named, so that selenium never looks for one on the network."""
    if request.param == "firefox":
        if not FIREFOX.is_dir():
            pytest.skip("Firefox is not installed; .ci/run does that")
        options = webdriver.FirefoxOptions()
        options.binary_location = str(FIREFOX / "FirefoxApp/firefox")
        options.add_argument("-headless")
        driver = webdriver.Firefox(options, webdriver.FirefoxService(str(FIREFOX / "geckodriver")))
    else:
        if not shutil.which("chromedriver"):
            pytest.skip("chromedriver is not installed")
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for argument in ("--headless", "--no-sandbox", "--disable-background-networking"):
            options.add_argument(argument)
        driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
    with driver:
        driver.set_window_size(1300, 900)
        yield driver


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Random walks, which loop, go back and cross; and two episodes of which one drops at its second step."""
    folder = tmp_path_factory.mktemp("run")
    pair = [acting(["on", "on"], "success", "abc"), acting(["on", "jump"], "failure", "abd")]
    record(folder, configured("graph"), [*walks(1, groups=4, members=8), [pair]])
    return Path(write_report([str(folder)])).as_uri()


def open_at(browser, page, group):
    browser.get("about:blank")
    browser.get(f"{page}#group={group}")
    browser.execute_script('document.getElementById("graph").draw()')


def opened_step(browser):
    return browser.find_element("css selector", ".step.chosen").get_attribute("data-step")


def tap(browser, selector):
    element = browser.find_element("css selector", selector)
    browser.execute_script('arguments[0].scrollIntoView({ block: "center" })', element)
    finger = ActionBuilder(browser, mouse=PointerInput("touch", "finger"))
    finger.pointer_action.move_to(element).pointer_down().pointer_up()
    finger.perform()


@pytest.mark.parametrize("group", range(4))
def test_no_line_crosses_a_box_and_every_arrow_opens_its_own_step(browser, page, group):
    open_at(browser, page, f"1.{group}")
    faults, arrows = browser.execute_script(FAULTS)
    assert not faults
    assert arrows > 10


def test_the_check_sees_a_line_through_a_box(browser, page):
    open_at(browser, page, "1.0")
    browser.execute_script('document.querySelector("#graph .edge path").setAttribute("d", "M0,0 L900,300")')
    assert "a line crosses a box" in browser.execute_script(FAULTS)[0][0]


def test_the_keyboard_reaches_what_the_pointer_does(browser, page):
    open_at(browser, page, "2.0")
    browser.find_element("css selector", "#values svg").send_keys(Keys.ARROW_RIGHT, Keys.ARROW_DOWN)
    tip = browser.find_element("id", "tip")
    assert "member 1 (failure), step 1" in tip.text and "and of 0 after “jump”" in tip.text
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    assert opened_step(browser) == "1.1"

    browser.find_element("css selector", "#graph summary").send_keys(Keys.TAB)
    for _ in range(4):
        if browser.switch_to.active_element.get_attribute("data-members"):
            break
        ActionChains(browser).send_keys(Keys.TAB).perform()
    assert "member 1 (failure), step 0" in tip.text
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    assert opened_step(browser) == "0.0"


def test_a_finger_opens_a_drop_and_an_arrow_and_reads_a_curve(browser, page):
    open_at(browser, page, "2.0")
    tap(browser, '[data-stroke="1.1"]')
    assert opened_step(browser) == "1.1"
    tap(browser, '.edge[data-opens="0.1"] rect')
    assert opened_step(browser) == "0.1"
    assert "1:1 failure" in browser.find_element("id", "explanation").text
    tap(browser, "#charts svg")
    assert "round" in browser.find_element("id", "tip").text
