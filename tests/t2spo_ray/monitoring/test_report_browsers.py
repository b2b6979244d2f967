"""The report in Chromium and in Firefox: every step of a real run of each algorithm, the graph, and a phone."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.support.wait import WebDriverWait

from actors.driver import launch
from learner.batching import Row
from t2spo_ray.method.registry import ALGORITHMS
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.monitoring import report
from t2spo_ray.monitoring.report import write_report
from t2spo_ray.monitoring.report.terms import LATER, OWN
from t2spo_ray.runs.episode_file import decode_steps, read_steps
from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import steps_of
from tests.helpers import small
from tests.reports import acting, configured, record, walks

pytestmark = pytest.mark.slow

FIREFOX = Path(sys.prefix, "firefox/bin")
"""Where .ci/run puts Firefox and geckodriver."""
NO_RATE_LIMIT = "--disable-ipc-flooding-protection"
"""The tests change the address faster than a browser otherwise allows."""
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
  const ids = part.dataset.opens.split(" ");
  for (const [at, id] of ids.entries()) {
    part.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    if (document.querySelector("#choice").open !== ids.length > 1) faults.push(`${part.ariaLabel} offers no choice`);
    document.querySelectorAll("#choice[open] a")[at]?.click();
    const opened = document.querySelector(".step.chosen");
    const words = [...part.querySelectorAll("text")].map((text) => text.textContent.replace("…", ""));
    const reply = opened.querySelector(".reply").textContent;
    const isOwn = !part.matches(".edge") || words.every((each) => reply.includes(each));
    if (opened.dataset.step !== id || !isOwn) faults.push(`${part.ariaLabel} opens another step`);
  }
}
const reached = [...svg.querySelectorAll(".edge")].flatMap((edge) => edge.dataset.opens.split(" "));
if (reached.length !== document.querySelectorAll(".step").length) faults.push("a step has no arrow");
return [faults, svg.querySelectorAll(".edge").length];
"""
READ = """
return arguments[0].map((address) => {
  history.replaceState(null, "", address);
  dispatchEvent(new Event("hashchange"));
  const step = document.querySelector(".step.chosen");
  const texts = (selector) => [...step.querySelectorAll(selector)].map((node) => node.textContent);
  const cells = (row) => [...row.cells].map((cell) => cell.textContent);
  const rows = (selector) => [...step.querySelectorAll(selector)].map(cells);
  return {
    id: step.dataset.step, colour: step.classList[1], sentence: texts(".sentence")[0], seen: texts(".observation")[0],
    terms: rows(".term"), later: rows(".later"), prompt: texts("#prompt")[0],
    sampled: texts("#prompt .sampled").join(""),
    tokens: [...step.querySelectorAll(".token")].map((token) => token.classList[1]),
    links: [...step.querySelectorAll("a")].map((link) => [link.hash, link.textContent]),
    titles: [...document.querySelectorAll("h4")].map((title) => title.textContent),
  };
});
"""
"""What the page shows at each of some addresses of steps."""
OVERFLOW = """
const inside = (box, outer) => box.left >= outer.left - 1 && box.right <= outer.right + 1;
const all = (selector) => [...document.querySelectorAll(selector)].filter((node) => node.checkVisibility());
const box = (node) => node.getBoundingClientRect();
return [
  ...all(".plot, #tip, select, #graph svg, dialog").filter((node) => !inside(box(node), box(document.documentElement))),
  ...all(".plot text").filter((node) => !inside(box(node), box(node.closest("svg"))) || box(node).height < 10),
  ...all("#tip, html, #explanation").filter((node) => node.scrollWidth > node.clientWidth),
  ...all("mark").filter((node) => box(node).height > 24),
].map((node) => node.outerHTML.slice(0, 99));
"""
"""The parts that are cut, too small to read, or broken across lines."""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    """The drivers are named, so that selenium never looks for one on the network."""
    if request.param == "firefox":
        if not FIREFOX.is_dir():
            pytest.skip("Firefox is not installed; .ci/run does that")
        options = webdriver.FirefoxOptions()
        options.binary_location = str(FIREFOX / "FirefoxApp/firefox")
        options.add_argument("-headless")
        options.set_preference("dom.navigation.navigationRateLimit.count", 0)
        driver = webdriver.Firefox(options, webdriver.FirefoxService(str(FIREFOX / "geckodriver")))
    else:
        if not shutil.which("chromedriver"):
            pytest.skip("chromedriver is not installed")
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for argument in ("--headless", "--no-sandbox", "--disable-background-networking", NO_RATE_LIMIT):
            options.add_argument(argument)
        driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
    with driver:
        driver.set_window_size(1300, 900)
        driver.set_script_timeout(300)
        yield driver


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Random walks, which loop, go back and cross; and two episodes of which one drops at its second step."""
    folder = tmp_path_factory.mktemp("a_run_whose_name_is_longer_than_any_phone_is_wide_" * 2)
    pair = [acting(["on", "on"], "success", "abc"), acting(["on", "jump"], "failure", "abd", malformed=[1])]
    pair[1].steps[1] = pair[1].steps[1].changed(admissible=False, reply_cut=True)
    long = acting(["on"] * 30, "success", map(str, range(31)))
    record(folder, configured("graph"), [*walks(1, groups=2, members=8), [pair], [[long]]])
    return Path(write_report([str(folder)])).as_uri()


@pytest.fixture(scope="module")
def real(policy, tmp_path_factory):
    """A page of a real run of each built-in algorithm, and their folders."""
    folder = tmp_path_factory.mktemp("real")
    runs = {name: RunFolder(folder / name) for name in ALGORITHMS}
    for name, run in runs.items():
        train(policy, run, name)
    return Path(write_report([*map(str, runs.values())])).as_uri(), runs


def train(policy, run, name):
    settings = ["run.ray=false", "run.rounds=3", "wandb.mode=disabled", "warmstart.steps=0", "eval.every=3"]
    settings += ["env.generator.eval_games=2", "rollout.tasks=2", f"model.name={policy}", f"algorithm.name={name}"]
    settings += ["estimator.min_support=4", "estimator.features=words"] * name.startswith("t2spo")
    settings += ["credit.gate_by=constant"] * (name in ("t2spo", "t2spo-ppo"))
    settings += [f"teacher.name={Path(str(run)).parent}/grpo/checkpoints/round-000003"] * (name == "distill")
    launch.train(small(*settings, f"run.dir={run}", "learner.lr=1e-3"))


def load(browser, address):
    browser.get("about:blank")
    browser.get(address)
    wait_for_the_page(browser)


def wait_for_the_page(browser):
    WebDriverWait(browser, 60, 0.05).until(lambda _: browser.find_elements("css selector", '[aria-busy="false"]'))


def open_at(browser, page, group):
    load(browser, f"{page}#group={group}")
    draw_the_graph(browser)


def draw_the_graph(browser):
    browser.execute_script('const graph = document.getElementById("graph"); graph.open = true; graph.draw()')


def number(text):
    return float(text.replace("\u2212", "-"))


def colour_of(value):
    return "gain" if value > 0 else "loss" if value < 0 else "level"


def check_the_sentence(shown, row):
    """Its advantage is the file's, its verb has that sign, and it names the largest terms for and against."""
    advantage, sentence = row["advantage"], shown["sentence"]
    assert number(re.match(r"Advantage (\S+)[:,]", sentence)[1]) == pytest.approx(advantage, rel=6e-3, abs=0)
    assert shown["colour"] == colour_of(advantage)
    if row["token_advantages"] is not None:
        assert shown["tokens"] == [*map(colour_of, row["token_advantages"])] or not any(row["token_advantages"])
        return
    assert {"gain": ": reinforced", "loss": ": discouraged", "level": ": neither"}[shown["colour"]] in sentence
    terms = {name: number(value) * np.sign(advantage) for name, value in shown["terms"]}
    named = {word: terms[name] for word, name in re.findall(r"(by|despite) (.*?) \(", sentence)}
    largest = {"by": max([0, *terms.values()]), "despite": min([0, *terms.values()])}
    assert named == {word: value for word, value in largest.items() if value}


def check_the_terms(shown, row):
    """They add up to the stored advantage, and the later steps' parts to their term, as far as four digits can."""
    terms = {name: number(value) for name, value in shown["terms"]}
    later = [number(value) for _, value in shown["later"]]
    assert "other terms" not in terms
    for parts, total in [([*terms.values()], row["advantage"] if row["terms"] else 0), (later, terms.get(LATER, 0))]:
        assert sum(parts) == pytest.approx(total, abs=1e-3 * sum(map(abs, parts)) + 1e-8)
    assert terms.get(OWN, 0) * ((row["action_value"] or 0) - (row["state_value"] or 0)) >= 0


def check_every_step(browser, run, policy):
    """Open each step of a run by its address, and compare what the page says with the files. Returns what it said."""
    tokenizer = Chat.load(policy).tokenizer
    stored = {}
    for phase, round in [(each, number) for each in ("train", "eval") for number in run.played(each)]:
        table = read_steps(*run.episode_file(phase, round))
        for row, step in zip(table.to_pylist(), steps_of(decode_steps(table)[0]), strict=True):
            place = f"group={round}.{row['group']}&step={round}.{row['member']}.{row['step']}"
            stored[f"#run={run.name}&phase={phase}&{place}"] = row, step
    said = browser.execute_script(READ, [*stored])
    for shown, (row, step) in zip(said, stored.values(), strict=True):
        assert (shown["id"], shown["seen"]) == ("{round}.{member}.{step}".format(**row), row["observation"])
        assert shown["prompt"] == tokenizer.decode([*step.prompt, *step.reply.ids])
        assert shown["sampled"] == tokenizer.decode(step.reply.ids[Row.of_steps([step])[0].unforced])
        for address, label in shown["links"]:
            target, _ = stored[address]
            assert label.endswith(f"step {target['step']}") and target["group"] == row["group"]
        if row["held_out"]:
            assert [title.partition(",")[0] for title in shown["titles"]] == ["Round 0", "Round 3"]
            assert (shown["colour"], shown["sentence"]) == ("level", "")
        else:
            check_the_sentence(shown, row)
            check_the_terms(shown, row)
    return said


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_step_of_a_real_run_says_what_its_file_does(browser, real, policy, name):
    page, runs = real
    load(browser, page)
    said = check_every_step(browser, runs[name], policy)
    found = {key for key in ("terms", "later", "tokens", "links") if any(shown[key] for shown in said)}
    expected = {"terms": name not in ("grpo", "rloo", "distill"), "later": name.endswith(("ppo", "gae"))}
    assert found == {"links", *filter((expected | {"tokens": name == "distill"}).get, [*expected, "tokens"])}
    assert name == "distill" or {"gain", "loss"} <= {shown["colour"] for shown in said}


def test_a_real_run_on_s3(browser, policy, s3, tmp_path):
    train(policy, run := RunFolder(f"{s3}/on-s3-{browser.name}"), "t2spo-gae")
    run.store.write("config.yaml", run.store.read("config.yaml").replace(bytes(policy), b"/gone"))
    assert write_report([str(run)]) == f"{run}/report.html"
    (file := tmp_path / "report.html").write_bytes(run.store.read("report.html"))
    load(browser, file.as_uri())
    assert any(shown["later"] for shown in check_every_step(browser, run, policy))


def test_every_example_of_a_habit_opens_its_step_though_the_page_is_a_sample(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TEXT_BUDGET", 150_000)
    record(tmp_path, configured("grpo"), walks(12, groups=8, members=8))
    load(browser, Path(write_report([str(tmp_path)])).as_uri())
    assert "of the run's 96 training groups" in browser.find_element("id", "sampling").text
    browser.find_element("css selector", "#habits summary").click()
    habits = browser.find_elements("css selector", ".habit")
    assert "jump" in [habit.find_element("tag name", "b").text for habit in habits]
    for habit in habits:
        kind = habit.find_element("tag name", "b").text
        assert kind not in ("on", "passing up jump")
        links = habit.find_elements("tag name", "a")
        assert links
        for link in links:
            link.click()
            reply = browser.find_element("css selector", ".step.chosen .reply").text
            assert (f">{kind.split()[-1]}<" in reply) != kind.startswith("passing up")
            assert not browser.find_element("id", "notice").text


def test_the_graph_of_a_long_episode_fits_and_zooms(browser, page):
    open_at(browser, page, "3.0")
    canvas, svg = (browser.find_element("css selector", each) for each in ("#graph .scroll", "#graph svg"))
    fitting = svg.size["width"]
    assert 0.9 * canvas.size["width"] < fitting <= canvas.size["width"]
    zoom_in, zoom_out, fit = browser.find_elements("css selector", ".zoom button")
    for button, factor in [(zoom_in, 1.6), (zoom_in, 2.56), (zoom_out, 1.6), (fit, 1), (zoom_out, 1)]:
        button.click()
        assert svg.size["width"] == pytest.approx(factor * fitting, abs=3)


def test_nothing_is_cut_at_a_phones_width(browser, page, tmp_path):
    """In a frame, since a browser's window cannot be so narrow."""
    frame = f'<iframe src="{page}#group=2.0&step=2.1.1" width="360" height="700"></iframe>'
    (file := tmp_path / "phone.html").write_text(frame)
    browser.get(file.as_uri())
    browser.switch_to.frame(0)
    wait_for_the_page(browser)
    draw_the_graph(browser)
    assert len(browser.find_elements("tag name", "mark")) == 3
    for chart in ("#charts svg", "#values svg"):
        browser.find_element("css selector", chart).send_keys(Keys.ARROW_RIGHT)
        tip, under = (browser.find_element("css selector", each).rect for each in ("#tip", chart))
        assert tip["height"] and not under["y"] - tip["height"] + 1 < tip["y"] < under["y"] + under["height"] - 1
        assert browser.execute_script(OVERFLOW) == []
    browser.find_element("css selector", "#graph .edge").send_keys(Keys.ENTER)
    assert browser.find_element("id", "choice").is_displayed()
    assert browser.execute_script(OVERFLOW) == []


def opened_step(browser):
    return browser.find_element("css selector", ".step.chosen").get_attribute("data-step")


def tap(browser, selector):
    element = browser.find_element("css selector", selector)
    browser.execute_script('arguments[0].scrollIntoView({ block: "center" })', element)
    finger = ActionBuilder(browser, mouse=PointerInput("touch", "finger"))
    finger.pointer_action.move_to(element).pointer_down().pointer_up()
    finger.perform()


@pytest.mark.parametrize("group", range(2))
def test_no_line_crosses_a_box_and_every_arrow_opens_its_own_step(browser, page, group):
    open_at(browser, page, f"1.{group}")
    faults, arrows = browser.execute_script(FAULTS)
    assert not faults
    assert arrows > 10


def test_the_check_sees_a_line_through_a_box(browser, page):
    open_at(browser, page, "2.0")
    browser.execute_script('document.querySelector("#graph .edge path").setAttribute("d", "M0,20 H900")')
    assert "a line crosses a box" in browser.execute_script(FAULTS)[0][0]


def test_the_keyboard_reaches_what_the_pointer_does(browser, page):
    open_at(browser, page, "2.0")
    browser.find_element("css selector", "#values svg").send_keys(Keys.ARROW_RIGHT, Keys.ARROW_DOWN)
    tip = browser.find_element("id", "tip")
    assert "member 1 (failure), step 1" in tip.text and "value: 0.5 → 0" in tip.text
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    assert opened_step(browser) == "2.1.1"

    browser.find_element("css selector", "#graph summary").send_keys(Keys.TAB)
    for _ in range(8):
        if browser.switch_to.active_element.get_attribute("data-members"):
            break
        ActionChains(browser).send_keys(Keys.TAB).perform()
    assert "2 steps, mean advantage" in tip.text
    ActionChains(browser).send_keys(Keys.ENTER, Keys.TAB, Keys.ENTER).perform()
    assert opened_step(browser) == "2.1.0"


def test_a_finger_opens_a_drop_and_an_arrow_and_reads_a_curve(browser, page):
    open_at(browser, page, "2.0")
    tap(browser, '[data-stroke="2.1.1"]')
    assert opened_step(browser) == "2.1.1"
    tap(browser, '.edge[data-opens="2.0.1"] rect')
    assert opened_step(browser) == "2.0.1"
    tap(browser, "#explanation tr:last-child a")
    assert opened_step(browser) == "2.1.1"
    tap(browser, "#charts svg")
    assert "round" in browser.find_element("id", "tip").text
