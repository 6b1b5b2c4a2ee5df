"""Memory in graphs of several agents, and for callers that hold their own transcript."""

import asyncio
import itertools
import random
from contextlib import suppress
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as stock
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, interrupt

from coldagent import GuardrailError, RunnableWithMemory
from coldagent.middleware import MemoryMiddleware
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import list_facts, scripted, stored, texts

ADA = {"configurable": {"session_id": "ada"}}


def thread(name="1", **more):
    return {"configurable": {"session_id": "ada", "thread_id": name, **more}}


def say(graph, text, config=ADA):
    return graph.invoke({"messages": [text]}, config)


def agent_of(replies, *middleware, tools=(), **keys):
    model = ScriptedChatModel(replies)
    return create_agent(model, tools, middleware=middleware, **keys), model


@pytest.fixture
def memory():
    return MemoryMiddleware(max_messages=1000)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: int = 1) -> str:
        """Refund an order."""
        paid.append(order)
        return "Refunded."

    return refund


@tool
def hand_off(runtime: ToolRuntime) -> Command:
    """Let the second agent answer."""
    done = ToolMessage("Handed off.", tool_call_id=runtime.tool_call_id)
    update = {"messages": [*runtime.state["messages"], done]}
    return Command(goto="second", update=update, graph=Command.PARENT)


class Program:
    """A graph, and what its model was sent. The model is a function of its prompt alone."""

    def __init__(self, shape, middleware):
        self.is_down, self.ids = False, itertools.count()
        self.model = ScriptedChatModel(self.reply)

        def look(key: str) -> str:
            """Look something up."""
            if key == "raises" and self.is_down:
                raise OSError("down")
            return f"{interrupt('sure?') if key == 'asks' else 'found'} {key}"

        def agent(*tools, **keys):
            return create_agent(self.model, [look, *tools], middleware=middleware, **keys)

        if shape == "one":
            self.graph = agent(checkpointer=InMemorySaver())
            return
        builder = StateGraph(MessagesState).add_node("second", agent())
        builder.add_node("first", agent(hand_off), destinations=("second",))
        if shape == "row":
            builder.add_edge("first", "second")
        self.graph = builder.add_edge(START, "first").compile(checkpointer=InMemorySaver())

    def reply(self, prompt):
        asked = max(at for at, message in enumerate(prompt) if message.type == "human")
        number, *plan = prompt[asked].text.split()
        done = sum(message.type == "ai" for message in prompt[asked:])
        step = plan[done] if done < len(plan) else None
        if step == "fails" and self.is_down:
            return OSError("down")
        if step in (None, "fails"):
            return f"Answer {number} after {len(prompt)}."
        calls = [tool_call("look", key=key) for key in step.split("+")]
        if step == "hands":
            calls = [tool_call("hand_off")]
        return [{**call, "id": f"c{next(self.ids)}"} for call in calls]

    def play(self, seed, shape):
        chance, states = random.Random(seed), []
        kinds = ["a", "a+b", "asks", "fails", "raises", *["hands"] * (shape == "handoff")]
        run = self.graph.invoke
        if seed % 2:
            run = lambda *given: asyncio.run(self.graph.ainvoke(*given))  # noqa: E731
        for number in range(9):
            config, move = thread(chance.choice("112")), chance.random()
            history = list(self.graph.get_state_history(config))
            ends = [state for state in history if not state.next]
            if move < 0.2 and ends:  # a fork, perhaps on a branch that was left
                config["configurable"] |= chance.choice(ends).config["configurable"]
            elif move < 0.35 and history and not history[0].next:
                kind = chance.choice([AIMessage, HumanMessage, SystemMessage])
                note = {"messages": [kind(f"operator{number}")]}
                self.graph.update_state(config, note, as_node=None if shape == "one" else "second")
            plan = chance.sample(kinds, chance.choice([0, 0, 1, 2]))
            given = {"messages": [" ".join([str(number), *plan])]}
            self.is_down = True
            for _ in range(4):
                try:
                    if "__interrupt__" not in run(given, config):
                        break
                    given = Command(resume="yes")
                except OSError:
                    last = self.graph.get_state(thread(config["configurable"]["thread_id"]))
                    if not getattr(last.values["messages"][-1], "tool_calls", 0) and move > 0.7:
                        break
                    given, self.is_down = None, False
                config = thread(config["configurable"]["thread_id"])
            states.append(self.graph.get_state(config).values["messages"])
        return [list(map(shown, each)) for each in (*states, *self.model.prompts)]


def shown(message):
    return message.type, message.content, getattr(message, "tool_calls", None)


@pytest.mark.parametrize("shape", ["one", "row", "handoff"])
@pytest.mark.parametrize("seed", range(8))
def test_a_graph_has_the_same_states_and_prompts_with_memory(memory, shape, seed):
    assert Program(shape, [memory]).play(seed, shape) == Program(shape, []).play(seed, shape)
    for name in memory.memory.conversations("ada"):
        asked = [turn.messages[0].text for turn in memory.memory.turns("ada", name)]
        assert len(asked) == len(set(asked)) > 0


@pytest.mark.parametrize("saver", [None, InMemorySaver])
@pytest.mark.parametrize("first_says", ["Draft.", tool_call("hand_off")])
def test_two_agents_store_one_turn(memory, saver, first_says):
    first, _ = agent_of(lambda _: first_says, memory, tools=[hand_off])
    second, model = agent_of(lambda _: "Final.", memory)
    builder = StateGraph(MessagesState).add_sequence([("first", first), ("second", second)])
    graph = builder.add_edge(START, "first").compile(checkpointer=saver and saver())
    for question in "One", "Two":
        say(graph, question, thread(conversation_id=None) if saver else ADA)
    turns = memory.memory.turns("ada")
    assert [(t.messages[0].text, t.messages[-1].text) for t in turns] == [
        ("One", "Final."),
        ("Two", "Final."),
    ]
    assert texts(model.prompts[-1]) == stored(memory, "ada")[:-1]


def test_a_swarm(memory):
    from langgraph_swarm import create_handoff_tool, create_swarm

    to_bob = [create_handoff_tool(agent_name="bob")]
    amy, _ = agent_of([tool_call("transfer_to_bob")], memory, tools=to_bob, name="amy")
    bob, model = agent_of(["Bob here.", "Still Bob."], memory, name="bob")
    swarm = create_swarm([amy, bob], default_active_agent="amy").compile(InMemorySaver())
    say(swarm, "Get Bob", thread())
    state = say(swarm, "Hello", thread())
    assert texts(state["messages"]) == stored(memory, "ada", "1")
    assert texts(model.prompts[-1]) == texts(state["messages"])[:-1]


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
def test_a_supervisor(memory):
    from langgraph_supervisor import create_supervisor

    worker, model = agent_of(["Four.", "Six."], memory, name="maths")
    boss = ScriptedChatModel(
        [tool_call("transfer_to_maths"), "4", tool_call("transfer_to_maths"), "6"]
    )
    team = create_supervisor([worker], model=boss).compile(InMemorySaver())
    say(team, "2 + 2?", thread())
    assert say(team, "3 + 3?", thread())["messages"][-1].text == "6"
    one, two = memory.memory.turns("ada", "1")
    assert (one.messages[-1].text, two.messages[-1].text) == ("4", "Six.")
    assert texts(model.prompts[-1]).count("2 + 2?") == 1


def test_a_deep_agent_and_its_sub_agent(memory):
    from deepagents import create_deep_agent

    task = tool_call("task", description="Dig", subagent_type="digger")
    model = ScriptedChatModel([task, "Dug.", "Done.", "Welcome."])
    digger = {"name": "digger", "description": "Digs.", "system_prompt": "Dig."}
    subagents = [{**digger, "model": model, "tools": [], "middleware": [memory]}]
    deep = create_deep_agent(model, middleware=[memory], subagents=subagents)
    say(deep, "Research"), say(deep, "Thanks")
    assert stored(memory, "ada") == ["Research", "", "Dug.", "Done.", "Thanks", "Welcome."]
    assert texts(model.prompts[1])[1:] == ["Dig"]
    assert texts(model.prompts[-1])[-5:] == stored(memory, "ada")[:-1]


def test_an_agent_as_the_node_after_another_agent():
    first, _ = agent_of(["Draft."])
    agent, model = scripted(["Final."])
    builder = StateGraph(MessagesState).add_sequence(
        [
            ("first", first),
            ("second", lambda state: {"messages": [agent.invoke(state["messages"])]}),
        ]
    )
    say(builder.add_edge(START, "first").compile(), "Write it")
    assert ("Draft." in model.prompts[0][-1].text, stored(agent, "ada")) == (
        True,
        ["Write it", "Final."],
    )


def test_the_user_and_the_conversation(memory):
    @dataclass
    class Context:
        user_id: str

    graph, model = agent_of(None, memory, checkpointer=InMemorySaver(), context_schema=Context)
    for name in "ab":
        graph.invoke(
            {"messages": [name]}, {"configurable": {"thread_id": name}}, context=Context("cy")
        )
    assert (memory.memory.conversations("cy"), texts(model.prompts[-1])) == (["b", "a"], ["b"])


def test_threads_that_share_a_conversation_keep_each_others_turns(memory):
    graph, model = agent_of(None, memory, checkpointer=InMemorySaver())
    for name, question in "1a", "2b", "1c", "2d":
        say(graph, question, thread(name, conversation_id=None))
    assert texts(model.prompts[-1])[::2] == stored(memory, "ada")[::2] == list("abcd")


def test_a_fork_and_a_replay(memory):
    graph, _ = agent_of(None, memory, checkpointer=InMemorySaver())
    say(graph, "one", thread())
    after_one = graph.get_state(thread()).config["configurable"]
    say(graph, "abandoned", thread()), say(graph, "two", thread(**after_one))
    before_model = next(s for s in graph.get_state_history(thread()) if s.next == ("model",))
    say(graph, "three", thread())
    graph.invoke(None, thread(**before_model.config["configurable"]))
    assert stored(memory, "ada", "1")[::2] == ["one", "two"]


def test_a_new_message_while_a_human_is_asked(memory, refund):
    gate = stock.HumanInTheLoopMiddleware({"refund": True})
    graph, model = agent_of(
        [tool_call("refund"), "Fine."], gate, memory, tools=[refund], checkpointer=InMemorySaver()
    )
    say(graph, "Refund it", thread()), say(graph, "Never mind", thread())
    assert [message.type for message in model.prompts[-1]] == ["human", "ai", "tool", "human"]
    assert [t.messages[0].text for t in memory.memory.turns("ada", "1")] == [
        "Refund it",
        "Never mind",
    ]


@pytest.mark.parametrize("where", ["request, before", "request, after", "state", "marked"])
def test_a_hidden_message_is_sent_and_not_stored(memory, where):
    @stock.wrap_model_call
    def in_request(request, handler):
        *earlier, question = request.messages
        both = [question, HumanMessage("hidden")][:: 1 if "after" in where else -1]
        return handler(request.override(messages=[*earlier, *both]))

    def add(state, runtime):
        marks = {"lc_source": "x"} if where == "marked" else {}
        return {"messages": [HumanMessage("hidden", additional_kwargs=marks)]}

    other = {"state": stock.before_model(add), "marked": stock.before_agent(add)}.get(
        where, in_request
    )
    graph, model = agent_of(lambda _: "Ok.", other, memory, checkpointer=InMemorySaver())
    say(graph, "one", thread()), say(graph, "two", thread())
    assert stored(memory, "ada", "1") == ["one", "Ok.", "two", "Ok."]
    assert "hidden" in texts(model.prompts[-1])[-2:]


def test_a_reworded_question_keeps_its_tool_results(memory, refund, paid):
    @stock.wrap_model_call
    def compact(request, handler):
        steps = request.messages[1:]
        return handler(
            request.override(messages=[HumanMessage("Gist"), *steps, HumanMessage("Go on")])
        )

    def reply(prompt):
        return "Done." if "Refunded." in texts(prompt) else tool_call("refund")

    say(agent_of(reply, compact, memory, tools=[refund])[0], "Refund it")
    assert (paid, stored(memory, "ada")) == ([1], ["Refund it", "", "Refunded.", "Done."])


def test_a_turn_that_is_compacted_out_of_the_state_stays_whole(memory, refund):
    summarize = stock.SummarizationMiddleware(
        ScriptedChatModel(lambda _: "Gist"), trigger=("messages", 5), keep=("messages", 2)
    )
    replies = [*(tool_call("refund", order=order) for order in range(3)), "Done."]
    say(agent_of(replies, summarize, memory, tools=[refund])[0], "Refund them")
    assert stored(memory, "ada") == ["Refund them", *["", "Refunded."] * 3, "Done."]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("has_thread", [False, True])
@pytest.mark.parametrize(
    "failure",
    [OSError("down"), AIMessage("Hal", response_metadata={"finish_reason": "content_filter"})],
)
def test_an_errors_text_is_no_answer(memory, order, has_thread, failure):
    retry = stock.ModelRetryMiddleware(max_retries=0)
    graph, _ = agent_of(
        [failure, "Ok."],
        *[retry, memory][::order],
        checkpointer=InMemorySaver() if has_thread else None,
    )
    for question in "one", "two":
        say(graph, question, thread(conversation_id=None) if has_thread else ADA)
    assert stored(memory, "ada") == [*["one"] * has_thread, "two", "Ok."]


@pytest.mark.parametrize("has_thread", [False, True])
@pytest.mark.parametrize("ending", ["closed", "sibling", "model"])
def test_a_tool_runs_once(memory, refund, paid, ending, has_thread):
    def explode() -> str:
        """Fail."""
        raise OSError("down")

    first = [tool_call("refund"), *[tool_call("explode")] * (ending == "sibling")]
    replies = [first, *[OSError("down")] * (ending == "model"), tool_call("refund"), "Done."]
    saver, config = (InMemorySaver(), thread(conversation_id=None)) if has_thread else (None, ADA)
    graph, _ = agent_of(replies, memory, tools=[refund, explode], checkpointer=saver)
    with suppress(OSError):
        for update in graph.stream({"messages": ["Refund it"]}, config):
            if ending == "closed" and "tools" in update:
                break
    assert say(graph, "Refund it", config)["messages"][-1].text == "Done."
    assert paid == [1]


@pytest.mark.parametrize("erase", ["clear", "forget"])
def test_an_erasure_deletes_the_threads(erase):
    saver = InMemorySaver()
    memory = MemoryMiddleware(checkpointer=saver)
    graph, _ = agent_of(["Ok.", OSError(), "Ok."], memory, checkpointer=saver)
    say(graph, "secret", thread("1", conversation_id=None))
    with pytest.raises(OSError):  # noqa: PT011
        say(graph, "secret", thread("2", conversation_id=None))
    say(graph, "hello", thread("3", session_id="bob"))
    getattr(memory.memory, erase)("ada")
    assert {each.config["configurable"]["thread_id"] for each in saver.list(None)} == {"3"}


@pytest.fixture(params=["agent", "middleware"])
def client(request, store_url, name):
    """`client(*texts)` sends a transcript of plain text, and gives what the model was sent."""
    keys = {"persistent_store": store_url, "keep_messages": "all"}

    def answer(prompt):
        return "OK." if prompt[-1].text == "thanks" else f"re: {prompt[-1].text}"

    agent, model = scripted(answer, memory=keys, name=name)
    graph = create_agent(model, middleware=[MemoryMiddleware(name=name, **keys)])

    def send(*questions):
        messages = []
        for question in map(HumanMessage, questions):
            messages += [question, AIMessage(answer([question]))]
        if request.param == "agent":
            agent.chat(messages[:-1], "ada")
        else:
            graph.invoke({"messages": messages[:-1]}, ADA)
        return texts(model.prompts[-1])[::2]

    send.stored = lambda: stored(agent, "ada")[::2]
    return send


def test_a_client_edits_and_regenerates(client):
    client("hi"), client("hi", "send 500")
    assert (
        client("hi", "send 50") == client("hi", "send 50") == client.stored() == ["hi", "send 50"]
    )


def test_a_client_edits_an_early_turn(client):
    questions = [f"q{number}" for number in range(30)]
    for count in range(1, 31):
        client(*questions[:count])
    assert client(*questions[:3], "edited") == client.stored() == [*questions[:3], "edited"]
    assert client("q0", "other", "q2", "next") == client.stored() == ["q0", "other", "q2", "next"]


def test_repeated_turns_are_all_kept(client):
    client("thanks")
    questions = ["thanks", "a", "thanks", "ab", "thanks", "end"]
    assert client(*questions) == client.stored() == questions
    assert client(*questions, "more") == client.stored() == [*questions, "more"]


def test_examples_are_added_once_and_remove_nothing(client):
    for question in "abc":
        client("example", question)
    assert client.stored() == ["example", "a", "b", "c"]


def test_a_checkpointed_node_brings_back_nothing_erased_or_blocked():
    def check(text):
        return {"result": "fatal" if "rude" in text else "success"}

    agent, model = scripted(input_guardrails=[check])
    builder = StateGraph(MessagesState)
    builder.add_node("node", lambda state: {"messages": [agent.invoke(state["messages"])]})
    graph = builder.add_edge(START, "node").compile(InMemorySaver())
    say(graph, "secret", thread())
    agent.memory.forget("ada")
    with pytest.raises(GuardrailError):
        say(graph, "rude", thread())
    say(graph, "one", thread())
    after_one = graph.get_state(thread()).config["configurable"]
    say(graph, "abandoned", thread()), say(graph, "two", thread(**after_one))
    assert texts(model.prompts[-1])[::2] == stored(agent, "ada")[::2] == ["one", "two"]


def test_examples_in_a_checkpointed_node_remove_nothing():
    (agent, _), examples = scripted(), [HumanMessage("example"), AIMessage("answer")]
    builder = StateGraph(MessagesState)
    builder.add_node("node", lambda s: {"messages": [agent.invoke([*examples, s["messages"][-1]])]})
    graph = builder.add_edge(START, "node").compile(InMemorySaver())
    for question in "abc":
        say(graph, question, thread())
    assert stored(agent, "ada")[::2] == ["example", "a", "b", "c"]


def test_an_edit_of_a_trimmed_turn():
    agent, model = scripted(memory={"max_messages": 8})
    said = []
    for question in map(HumanMessage, "abcdefghij"):
        said += [question, AIMessage(agent.chat([*said, question]).message)]
    for _ in range(2):
        agent.chat([*said[:4], HumanMessage("edit")])
        assert texts(model.prompts[-1])[::2] == stored(agent)[::2] == ["a", "b", "edit"]


def test_a_fork_from_a_trimmed_turn():
    memory = MemoryMiddleware(max_messages=8)
    graph, model = agent_of(None, memory, checkpointer=InMemorySaver())
    say(graph, "a", thread()), say(graph, "b", thread())
    early = graph.get_state(thread()).config["configurable"]
    for question in "cdefghij":
        say(graph, question, thread())
    say(graph, "fork", thread(**early)), say(graph, "next", thread())
    assert texts(model.prompts[-1])[::2] == stored(memory, "ada", "1")[::2]
    assert stored(memory, "ada", "1")[::2] == ["a", "b", "fork", "next"]


def test_a_threads_earlier_turns_are_sent_redacted():
    memory = MemoryMiddleware(max_messages=2, recall=True, redact=True)
    graph, model = agent_of(lambda _: "Ok.", memory, checkpointer=InMemorySaver())
    for question in "My cat Miso is at a@b.example", "Hello", "Where is my cat Miso?":
        say(graph, question, thread())
    assert "Miso is at [email]" in model.prompts[-1][-1].text
    assert "a@b.example" not in str(model.prompts[1:])


def test_a_thread_does_not_carry_one_users_words_to_another(memory):
    graph, model = agent_of(None, memory, checkpointer=InMemorySaver())
    say(graph, "secret", thread()), say(graph, "hello", thread(session_id="bob"))
    assert (texts(model.prompts[-1]), stored(memory, "bob", "1")[::2]) == (["hello"], ["hello"])
    say(graph, "again", thread())
    assert stored(memory, "ada", "1")[::2] == ["secret", "again"]


@pytest.mark.parametrize("way", ["middleware", "runnable"])
def test_going_back_leaves_no_turn_out_of_both_summary_and_window(way):
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    keys = {"max_messages": 8, "summarize": summary, "keep_messages": "all"}
    if way == "middleware":
        app, model = agent_of(None, holder := MemoryMiddleware(keys))
    else:
        graph, model = agent_of(None)
        app = holder = RunnableWithMemory(graph, keys)
    for number in range(60):
        say(app, f"fact{number}")
    for _ in range(30):
        holder.memory.undo("ada")
    say(app, "next")
    said = " ".join(texts(model.prompts[-1])).split()
    assert {word for word in said if word.startswith("fact")} == {f"fact{n}" for n in range(30)}
