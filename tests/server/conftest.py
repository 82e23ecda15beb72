import contextlib
import http.client
import json
import threading
import types

import openai
import pytest

import litert_executor as lx
from litert_executor.executor.batch import Scored
from litert_executor.server import access, app, connections
from tests.waiting import wait_for


@contextlib.contextmanager
def serving(llm, key=None, hosts=(), origins=(), **settings):
    """The real server on loopback, in a thread, so that a test can steer its model. Gives its address."""
    application = app.application(llm._engine, "chatty", access.AccessRules(key, hosts, origins), **settings)
    with connections.listen("127.0.0.1", 0) as listener:
        server = connections.Server(application, listener)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield listener.getsockname()
        finally:
            server.should_exit = True
            thread.join()


def sent(address, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(*address, timeout=60)
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, named)
    return connection


def posted(address, route, body):
    """The status and the JSON of the answer."""
    with contextlib.closing(sent(address, "POST", f"/v1/{route}", body)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def client_of(address, key="none"):
    return openai.OpenAI(base_url="http://{}:{}/v1".format(*address), api_key=key, max_retries=0)


@pytest.fixture(scope="package")
def chatty_model(converted):
    return converted["chatty"]


@pytest.fixture(scope="package")
def served(chatty_model):
    with lx.load(chatty_model.bundle, threads=1) as llm:
        yield llm


@pytest.fixture(scope="package")
def address(served):
    with serving(served) as address:
        yield address


@pytest.fixture(scope="package")
def client(address):
    with client_of(address) as client:
        yield client


@pytest.fixture
def wants(monkeypatch, chatty_model):
    from tests.chatty import wanting

    return lambda *replies: wanting(monkeypatch, chatty_model.tokenizer, *replies)


@pytest.fixture
def held(served, monkeypatch):
    """Makes each step wait for `go_on`. `requests` are those that were made, and `stepped` those of each step."""
    held = types.SimpleNamespace(go_on=threading.Event(), requests=[], stepped=[])
    step = served._engine.step
    make_request = served._engine.request

    def held_step(requests):
        held.stepped += requests
        held.go_on.wait(60)
        step(requests)

    def recorded_request(*given):
        request = make_request(*given)
        held.requests.append(request)
        return request

    monkeypatch.setattr(served._engine, "step", held_step)
    monkeypatch.setattr(served._engine, "request", recorded_request)
    yield held
    held.go_on.set()


def was_abandoned(request):
    """Whether the engine has dropped a request before the end of its answer."""
    return request.is_finished and request.sequence.finish_reason is None


@pytest.fixture
def prefills(served, monkeypatch):
    """The first position and the length of each chunk that is prefilled, which is what takes a prompt's time."""
    chunks = []
    forward = served.executor.runner.forward

    def recorded(batch, *more):
        chunks.extend((item.state.length, len(item.tree)) for item in batch if item.scored is not Scored.ALL)
        return forward(batch, *more)

    monkeypatch.setattr(served.executor.runner, "forward", recorded)
    return chunks
