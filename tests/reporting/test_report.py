import shutil
from pathlib import Path

import pytest

import hptune
from hptune.api.report import report
from hptune.api.trials import list_trials
from hptune.reporting.report import page as render
from hptune.study.open import Target
from tests import tiny
from tests.curves import UNIT, spend, stretch, study
from tests.processes import PATIENCE

pytestmark = pytest.mark.xdist_group("report")

TAG = "</script><img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture(scope="module")
def opened():
    """Opens a file in a browser that has no network. Any error, dialog or request fails the test."""
    browser_path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path).new_context(offline=True)
        browser.set_default_timeout(PATIENCE * 1000)

        def opened(path):
            page, trouble = browser.new_page(), []
            for event in ("pageerror", "dialog"):
                page.on(event, lambda error: trouble.append(error))
            page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
            page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
            page.goto(Path(path).absolute().as_uri())
            page.wait_for_function(
                "() => [...document.querySelectorAll('.plot')].every((p) => p.querySelector('.main-svg'))"
            )
            assert not trouble
            return page

        yield opened


def curve(settings, epoch):
    return (
        None
        if settings["x"] < 0.15
        else {"score": settings["x"] * (1 - 0.5**epoch), "cost": settings["x"] + settings["y"]}
    )


def column(page, number):
    return page.locator(f"#trials tbody td:nth-child({number})").all_text_contents()


@pytest.mark.slow
def test_the_page_shows_a_study_with_its_users_text_as_text_and_stays_usable_at_1000_trials(join, opened):
    keys = {"metric": ["score", "cost"], "direction": ["maximize", "minimize"]}
    claims = join(study({"y": UNIT, TAG: {"choices": [TAG, "plain"]}}, keys, trials=16, sampler="random"))
    trials, result = spend(claims, curve), hptune.load("study")
    page = opened(tiny.invoke("report", "study").stdout.strip())
    headings = [
        "Verdict",
        "All metrics",
        "Best score against time",
        "Learning curves",
        "Importances",
        "Score against each parameter",
        "Pareto front",
        "Trials",
    ]
    assert [text for text in page.locator("h2").all_text_contents() if text != "Advice"] == headings
    text = page.inner_text("body")
    assert f"hptune train study --trial {result.best.number}" in text
    saved = sum(8 - trial["epochs"] for trial in trials if trial["state"] == "pruned")
    assert f"Pruning saved {saved:g} of" in text
    assert "<b>it diverged</b>" in column(page, 10)
    assert page.locator("img, #trials b").count() == 0
    assert TAG in page.locator(".xtick text").all_text_contents()
    assert TAG in page.locator(".ytick text").all_text_contents()
    crosses = page.evaluate(
        "() => document.querySelectorAll('.plot')[1].data.find((d) => d.name == 'pruned' && d.marker).x"
    )
    assert crosses == [trial["epochs"] for trial in trials if trial["state"] == "pruned"]

    many = [trials[number % 16] | {"number": number} for number in range(1000)]
    Path("many.html").write_text(
        render(claims.record, result, many, {}, {"split": "validation", "analysis": None, "why_not": None}, "study")
    )
    page = opened("many.html")
    for _ in range(2):
        page.click("#trials th:nth-child(3)")
    values = sorted((trial["value"] for trial in many if trial["value"] is not None), reverse=True)
    assert column(page, 3) == [f"{value:.4f}" for value in values] + ["-"] * (1000 - len(values))


@pytest.mark.slow
def test_a_study_with_no_finished_trial_has_a_page_and_only_a_report_is_replaced(join, opened):
    claims = join(study())
    assert "No trial has completed yet" in opened(report(Target.of("study"), None, "study").file).inner_text("#verdict")
    stretch(claims, claims.claim())
    claims.claim()
    page = opened(report(Target.of("study"), None, "study").file)
    assert column(page, 2) == [trial["state"] for trial in list_trials(Target.of("study"))]
    Path("notes.html").write_text("mine")
    with pytest.raises(hptune.InputError, match="overwrites nothing"):
        report(Target.of("study"), Path("notes.html"), "study")


@pytest.mark.slow
def test_the_csv_holds_no_formula(join):
    spend(join(study({"x": -0.5, "epochs": 1, "text": {"choices": ["=1+1", " @SUM(A1)", "-2+3"]}})))
    cells = {line.rpartition(",")[2] for line in tiny.invoke("trials", "study", "--csv").stdout.splitlines()[1:]}
    assert cells == {"'=1+1", "' @SUM(A1)", "'-2+3"}
