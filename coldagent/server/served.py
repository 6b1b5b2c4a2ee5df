"""An agent as the server uses it. No other part of the server reads an agent's private parts."""

from functools import cached_property

from coldagent.agent import Agent
from coldagent.server.hints import Hints
from coldagent.stores.in_process import InProcessStore


class ServedAgent:
    """A served agent is an agent together with the facts about it that routing needs."""

    def __init__(self, agent: Agent) -> None:
        scope = agent._scope
        self.agent = agent
        self.remembers = scope.remembers
        self.needs_user = scope.remembers and scope.keys.per_user is not False
        self.remembers_in_process = scope.remembers and isinstance(scope.store, InProcessStore)
        self.can_replace = scope.store.can_trim
        self.redacted = scope.redactor.text
        self.hints = Hints()

    @cached_property
    def for_background(self) -> Agent:
        """Its model, with no memory, persona or tools. The guardrails stay: anyone can ask this."""
        blueprint = self.agent._blueprint
        plain = Agent(chat_model=blueprint.model._plain)
        plain._blueprint.input_guardrails = blueprint.input_guardrails
        plain._blueprint.output_guardrails = blueprint.output_guardrails
        return plain
