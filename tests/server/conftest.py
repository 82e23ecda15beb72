import contextlib
import threading

import openai
import pytest
import uvicorn

import litert_executor as lx
from litert_executor.server import access, app, listening
from tests.waiting import wait_for


@contextlib.contextmanager
def serving(llm, key=None, hosts=(), origins=()):
    """The real server on loopback, in a thread, so that a test can steer its model. Gives its address."""
    application = app.application(llm._engine, "chatty", access.Rules.of(key, hosts, origins))
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, lifespan="off", timeout_graceful_shutdown=5))
    with listening.bound("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            wait_for(lambda: server.started)
            yield listener.getsockname()
        finally:
            server.should_exit = True
            thread.join()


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
