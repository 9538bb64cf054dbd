import io
import json
import re
from wsgiref.util import setup_testing_defaults

import optuna
import optuna_dashboard
import pytest

from hptune.reporting.dashboard_guard import guarded

NOTE = {"version": 1, "body": "looks good"}


@pytest.fixture
def study():
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage)
    study.storage = storage
    study.ask()
    return study


def send(study, method, path, body=None, **headers):
    data, statuses = json.dumps(body).encode(), []
    environ = {"REQUEST_METHOD": method, "PATH_INFO": path, "HTTP_HOST": "127.0.0.1:8080"}
    environ |= {"wsgi.input": io.BytesIO(data), "CONTENT_LENGTH": str(len(data)), "CONTENT_TYPE": "application/json"}
    setup_testing_defaults(environ)
    environ |= {f"HTTP_{name.upper()}": value for name, value in headers.items()}
    application = guarded(optuna_dashboard.wsgi(study.storage), ["Tuner.test"])
    text = b"".join(application(environ, lambda status, *_: statuses.append(int(status[:3])))).decode()
    return statuses[0], text


def test_every_route_that_writes_is_refused_but_for_notes(study):
    routes = [route for route in optuna_dashboard.wsgi(study.storage).routes if route.method != "GET"]
    answers = {
        route.rule: send(study, route.method, re.sub(r"<.*?>", "0", route.rule), NOTE | {"study_name": "other"})
        for route in routes
    }
    notes = [rule for rule in answers if rule.endswith("/note")]
    assert [answers.pop(rule)[0] for rule in notes] == [204, 204]
    assert len(answers) > 10
    assert all(status == 403 and "hptune delete" in text for status, text in answers.values())
    assert optuna.get_all_study_names(study.storage) == [study.study_name]
    assert optuna_dashboard.get_note(study) == "looks good"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:1", "[::1]:8080", "192.0.2.7", "tuner.test:80")),
        *((host, 403) for host in ("other.test:8080", "localhost.other.test", "127.0.0.1.other.test", "")),
    ],
)
def test_it_answers_only_to_its_own_names(study, host, status):
    assert send(study, "GET", "/api/studies", host=host)[0] == status


@pytest.mark.parametrize(
    ("origin", "status"),
    [("http://127.0.0.1:8080", 204), ("https://tuner.test", 204), ("http://127.0.0.1:9", 403), ("null", 403)],
)
def test_another_site_cannot_write_a_note(study, origin, status):
    assert send(study, "PUT", "/api/studies/0/note", NOTE, origin=origin)[0] == status


def test_the_page_loads_the_script_that_shows_a_refusal(study):
    path = re.search(r'<script src="(.*?)"></script></head>', send(study, "GET", "/dashboard/studies/0")[1])[1]
    assert "reason" in send(study, "GET", path)[1]
