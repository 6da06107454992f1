"""Real clients, unchanged, against published models."""

import functools
import html
import http.server
import json
import re
import subprocess
import threading

import openai
import pydantic
import pytest
from program import ROOT, write_rows
from published import GRANITE, SMOLLM2, hub_model
from serving import Server

pytestmark = pytest.mark.long

QUESTION = "What is the weather in Oslo?"
FACT = "Ada is 36 years old. Give her name and age as JSON, with the keys name and age."


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str


class Person(pydantic.BaseModel):
    """A person's name and age."""

    name: str
    age: int


@pytest.fixture(scope="module", autouse=True)
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, "127.0.0.1", prepend=",")
        yield


@pytest.fixture(scope="module")
def granite():
    with Server(model=hub_model(GRANITE), context=1024, batch=4) as running:
        yield running


def test_the_openai_packages_tool_loop_and_parse(granite):
    chats = granite.client.chat.completions
    settings = {"model": granite.model, "temperature": 0, "max_tokens": 40}
    messages, tools = [{"role": "user", "content": QUESTION}], [openai.pydantic_function_tool(Weather)]
    with chats.stream(messages=messages, tools=tools, **settings) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (call.function.parsed_arguments, choice.finish_reason) == (Weather(city="Oslo"), "tool_calls")
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
    answer = chats.create(messages=messages, tools=tools, **settings)
    assert "17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0

    parsed = chats.parse(messages=[{"role": "user", "content": FACT}], response_format=Person, **settings)
    assert parsed.choices[0].message.parsed == Person(name="Ada", age=36)


def test_the_openai_packages_responses(granite):
    responses = granite.client.responses
    settings = {"model": granite.model, "temperature": 0, "max_output_tokens": 40}
    items, tools = [{"role": "user", "content": QUESTION}], [openai.pydantic_function_tool(Weather)]
    [call] = responses.parse(input=items, tools=tools, **settings).output
    assert call.parsed_arguments == Weather(city="Oslo")
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}]
    with responses.stream(input=items, tools=tools, **settings) as stream:
        assert "17" in stream.get_final_response().output_text
    assert responses.parse(input=FACT, text_format=Person, **settings).output_parsed == Person(
        name="Ada", age=36
    )


@pytest.fixture
def langchain(granite):
    from langchain_openai import ChatOpenAI  # late, as only the long tests have it

    return ChatOpenAI(
        model=granite.model, base_url=granite.url + "/v1", api_key="-", temperature=0, max_tokens=40
    )


def test_langchains_bind_tools(langchain):
    bound = langchain.bind_tools([Weather])
    answer = functools.reduce(lambda a, b: a + b, bound.stream(QUESTION))
    [call] = answer.tool_calls
    assert (call["name"], call["args"]) == ("Weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "17 degrees"}
    assert "17" in bound.invoke([("user", QUESTION), answer, result]).content


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(langchain, method):
    assert langchain.with_structured_output(Person, method=method).invoke(FACT) == Person(name="Ada", age=36)


def harness_tasks(folder):
    """Tasks that read local files."""
    import datasets

    def task(name, rows, **settings):
        file = str(write_rows(folder / f"{name}.jsonl", rows))
        load = functools.partial(datasets.load_dataset, "json", data_files={"test": file}, cache_dir=folder)
        return {"task": name, "custom_dataset": lambda **_: load(), "test_split": "test"} | settings

    questions = [
        ("The capital of France is", ["Rome", "Paris", "a cheese"], 1),
        ("Water freezes when it gets", ["cold", "loud", "très chaud"], 0),
        ("Two plus two is", ["five", "twenty-two", "four"], 2),
        ("The fastest land animal is the", ["cheetah", "horse", "lion"], 0),
    ]
    rows = [dict(zip(["question", "choices", "answer"], row, strict=True)) for row in questions]
    text = (ROOT / "LICENSE").read_text()
    return [
        task(
            "choice",
            rows,
            output_type="multiple_choice",
            doc_to_text="question",
            doc_to_choice="choices",
            doc_to_target="answer",
            metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
        ),
        task(
            "perplexity",
            [{"text": text[:700]}, {"text": "Été à Zürich, 😀."}],  # the first takes several windows
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
            metric_list=[{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
        ),
    ]


def test_the_evaluation_harness_scores_as_it_does_with_transformers(tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    def evaluate(model):
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(
            model, tasks=harness_tasks(tmp_path), task_manager=manager, bootstrap_iters=0
        )

    folder, window = str(hub_model(SMOLLM2)), 64
    theirs = evaluate(HFLM(folder, dtype="float32", device="cpu", batch_size=4, max_length=window))
    with Server(model=folder) as server:
        # This client takes two off the length that it is given.
        url = server.url + "/v1/completions"
        ours = evaluate(LocalCompletionsAPI(model=folder, base_url=url, batch_size=4, max_length=window + 2))
    print(f"\nours {ours['results']}\ntheirs {theirs['results']}")
    for metric in ["acc,none", "acc_norm,none"]:
        assert ours["results"]["choice"][metric] == theirs["results"]["choice"][metric]
    for metric in ["word_perplexity,none", "bits_per_byte,none"]:
        expected = theirs["results"]["perplexity"][metric]
        assert ours["results"]["perplexity"][metric] == pytest.approx(expected, rel=1e-4)
    for mine, other in zip(ours["samples"]["choice"], theirs["samples"]["choice"], strict=True):
        for (value, greedy), expected in zip(mine["filtered_resps"], other["filtered_resps"], strict=True):
            assert (value, greedy) == (pytest.approx(expected[0], abs=1e-3), expected[1])


PAGE = """<pre id="out"></pre><script type="module">
const texts = [];
try {
  const answer = await fetch(new URLSearchParams(location.search).get("api") + "/v1/chat/completions", {
    method: "POST",
    headers: {"Content-Type": "application/json", "Authorization": "Bearer secret"},
    body: JSON.stringify({messages: [{role: "user", content: "E"}], stream: true}),
  });
  let events = "";
  for await (const piece of answer.body.pipeThrough(new TextDecoderStream())) events += piece;
  for (const [, data] of events.matchAll(/^data: ({.*)$/gm))
    texts.push(JSON.parse(data).choices[0].delta.content);
} catch (error) {
  texts.push(error.name);
}
out.textContent = JSON.stringify(texts.filter(Boolean));
</script>"""


@pytest.mark.needs("chromium")
def test_a_page_on_another_origin_streams_a_chat_in_a_browser(scripted, tmp_path):
    (tmp_path / "index.html").write_text(PAGE)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def shown(origin, server):
        line = [
            *[
                "chromium",
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                f"--user-data-dir={tmp_path}/profile",
            ],
            # It may reach this machine only.
            *["--disable-background-networking", "--no-proxy-server"],
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            *["--virtual-time-budget=20000", "--dump-dom", f"{origin}/?api={server.url}"],
        ]
        page = subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
        return json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', page)[1]))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        try:
            origin = f"http://127.0.0.1:{pages.server_port}"
            with Server(model=scripted.model, cors=origin, api_key="secret") as allowing:
                assert shown(origin, allowing) == ["😀", "!"]
            assert shown(origin, scripted) == ["TypeError"]
            assert scripted.metrics()['requests_total{status="403"}'] == 1
        finally:
            pages.shutdown()
