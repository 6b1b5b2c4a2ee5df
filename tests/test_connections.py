"""How each real client connects: event loops, forks, proxies, certificates and timeouts."""

import asyncio
import gc
import ssl

import httpx
import httpx2
import openai
import pytest
import trustme
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_mistralai import ChatMistralAI
from langchain_ollama import ChatOllama
from langchain_openai import AzureChatOpenAI, ChatOpenAI

from coldagent import ChatModel
from harness import faults
from tests.support.provider import PROVIDERS, Provider

STOCK = {
    "openai": (ChatOpenAI, {}),
    "azureOpenAI": (AzureChatOpenAI, {"api_version": "2024-10-21"}),
    "anthropic": (ChatAnthropic, {}),
    "gemini": (ChatGoogleGenerativeAI, {}),
    "mistral": (ChatMistralAI, {}),
    "ollama": (ChatOllama, {}),
}
every_provider = pytest.mark.parametrize("name", PROVIDERS)


def stock(provider, name="openai", **arguments):
    (kind, more), config = STOCK[name], provider.config(name)
    url = {"azure_endpoint" if name == "azureOpenAI" else "base_url": config["base_url"]}
    return kind(model=config["model_name"], api_key="k", **url, **more, **arguments)


def both_ways(model):
    assert model.chat("a").message == "You said: a"
    assert asyncio.run(model.achat("b")).message == "You said: b"


@pytest.fixture(params=["built", "passed"])
def make(request, provider):
    if request.param == "built":
        return lambda name, **options: ChatModel(provider.config(name, options=options))
    return lambda name, **options: ChatModel(stock(provider, name, **options))


@pytest.fixture
def proxy():
    """It answers by itself, so `provider` sees only the requests that came directly."""
    with Provider() as server:
        yield server


@pytest.fixture
def timeouts(monkeypatch):
    """The (connect, read) seconds of the requests, as the HTTP libraries were told them."""
    seen = set()

    def watch(kind, method):
        send = getattr(kind, method)

        def watched(self, request):
            seen.add(tuple(request.extensions["timeout"][key] for key in ("connect", "read")))
            return send(self, request)

        monkeypatch.setattr(kind, method, watched)

    for library in httpx, httpx2:
        watch(library.HTTPTransport, "handle_request")
        watch(library.AsyncHTTPTransport, "handle_async_request")
    return seen


@pytest.mark.parametrize("name", STOCK)
def test_each_loop_and_process_has_its_own_connection(provider, make, name):
    model = make(name)
    both_ways(model)
    faults.join([faults.fork(lambda: both_ways(model))], 60)
    both_ways(model)
    ports = [each.port for each in provider.requests]
    assert (len(ports), len(set(ports)), ports[4]) == (6, 5, ports[0])


@every_provider
def test_a_model_per_request_reuses_the_connection_and_certificates(provider, name, monkeypatch):
    both_ways(ChatModel(provider.config(name)))
    gc.collect()  # some clients close when collected
    monkeypatch.setattr(ssl.SSLContext, "__new__", lambda *args: pytest.fail("a new context"))
    both_ways(ChatModel(provider.config(name)))
    assert provider.requests[0].port == provider.requests[2].port


def test_the_apps_models_stay_as_they_were(provider):
    unrelated, passed = stock(provider), stock(provider)
    unrelated.invoke("before")
    client = passed.root_client._client  # LangChain shares this one between its models

    def state():
        return [dict(vars(each)) for each in (passed, unrelated, client, client._transport)]

    before = state()
    for model in provider.config(), passed, passed.bind(seed=1).with_fallbacks([passed]):
        both_ways(ChatModel(model))
    assert state() == before
    unrelated.invoke("after")
    first, *ours, last = (each.port for each in provider.requests)
    assert first == last not in ours


@pytest.mark.parametrize("name", ["anthropic", "gemini"])
def test_a_model_that_the_app_has_used_works_on_for_both(provider, name):
    passed = stock(provider, name)
    passed.invoke("before")
    before = dict(vars(passed))
    both_ways(ChatModel(passed))
    gc.collect()
    assert vars(passed) == before
    passed.invoke("after")
    first, *ours, last = (each.port for each in provider.requests)
    assert first == last not in ours


@pytest.mark.parametrize("name", STOCK)
def test_the_environments_proxy(provider, proxy, make, name, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    model = make(name)
    both_ways(model), both_ways(model)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    both_ways(make(name))
    assert (len(proxy.requests), len(provider.requests)) == (4, 2)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("openai", "openai_proxy"),
        ("anthropic", "anthropic_proxy"),
        ("gemini", "client_args"),
        ("ollama", "client_kwargs"),
    ],
)
def test_a_models_own_proxy(provider, proxy, make, name, option):
    model = make(name, **{option: proxy.url if "proxy" in option else {"proxy": proxy.url}})
    both_ways(model), both_ways(model)
    assert (len(proxy.requests), len(provider.requests)) == (4, 0)


@pytest.mark.parametrize("name", STOCK)
def test_the_apps_own_http_client_is_used(provider, proxy, make, name):
    library = httpx if name in ("mistral", "ollama") else httpx2
    transport = library.HTTPTransport(proxy=proxy.url)
    with library.Client(transport=transport, base_url=provider.url) as client:
        options = {
            "mistral": {"client": client},
            "ollama": {"sync_client_kwargs": {"transport": transport}},
            "gemini": {"client_args": {"transport": transport}},
        }
        make(name, **options.get(name, {"http_client": client})).chat("hi")
    assert (len(proxy.requests), len(provider.requests)) == (1, 0)


def test_the_apps_own_sdk_client_is_used(provider, proxy, make):
    with httpx2.Client(proxy=proxy.url) as client:
        sdk = openai.OpenAI(api_key="k", base_url=provider.url, http_client=client)
        both_ways(make("openai", root_client=sdk, client=sdk.chat.completions))
    assert (len(proxy.requests), len(provider.requests)) == (1, 1)


def test_gemini_on_the_other_http_library(provider, monkeypatch):
    monkeypatch.setenv("GOOGLE_GENAI_HTTP_CLIENT", "httpx")
    both_ways(ChatModel(provider.config("gemini")))


@every_provider
def test_certificates_are_checked(name, monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = Provider()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http", "https")
    with server:
        with pytest.raises(Exception, match="(?i)connect|certificate"):
            ChatModel(server.config(name)).chat("hi")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        both_ways(ChatModel(server.config(name)))


@every_provider
@pytest.mark.parametrize(("given", "expected"), [(None, (10, 600)), (900, (10, 900)), (4, (4, 4))])
def test_timeouts(provider, timeouts, name, given, expected):
    both_ways(ChatModel(provider.config(name, **({"timeout": given} if given else {}))))
    assert timeouts == {expected}


def test_another_provider_times_out_too(provider, timeouts):
    config = provider.config(options={"use_responses_api": False}) | {"provider": "langsmith"}
    both_ways(ChatModel(config))
    assert timeouts == {(10, 600)}


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("own", "keys", "expected"),
    [
        ({}, {}, (10, 600)),
        ({"timeout": 7}, {}, (7, 7)),
        ({"timeout": 7}, {"timeout": 30}, (10, 30)),
    ],
)
def test_timeouts_with_the_apps_own_client(provider, timeouts, name, own, keys, expected):
    with httpx2.Client(**own) as client:
        both_ways(ChatModel(provider.config(name, options={"http_client": client}, **keys)))
    assert timeouts == {expected}


def test_timeouts_that_the_app_chose_are_kept(provider, timeouts):
    both_ways(ChatModel(provider.config(options={"timeout": httpx2.Timeout(50, connect=20)})))
    both_ways(ChatModel(provider.config(options={"request_timeout": 40})))
    both_ways(ChatModel(stock(provider, timeout=30)))
    assert timeouts == {(20, 50), (10, 40), (30, 30)}
