"""Hand-offs: another agent takes the rest of a turn, in the first agent's conversation.

Who has the turn is read from its steps, so a retry or a resume in any process finds the same agent.
"""

from collections.abc import Sequence
from copy import copy

from langchain_core.messages import BaseMessage

from coldagent.conversation.calls import calls_in
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.delegate import HandoffTool


def agents_of(first: AgentBlueprint, steps: Sequence[BaseMessage]) -> list[AgentBlueprint]:
    """The agents that have had the turn, in order. The last one has it now."""
    agents = [first]
    if not (first.hands_off and steps):
        return agents
    round_of_last_handoff = -1
    for call in calls_in(steps):
        toolbox = agents[-1].toolbox
        tool = toolbox.tool_named(call.name) if toolbox else None
        if isinstance(tool, HandoffTool) and call.state == "done":
            round_ = max(at for at in range(call.at) if steps[at].type == "ai")
            if round_ != round_of_last_handoff:  # of several in one round, the first counts
                agents.append(tool.agent.runnable.bound.blueprint)
                round_of_last_handoff = round_
    return agents


def under_the_others(agents: list[AgentBlueprint]) -> AgentBlueprint:
    """The last agent, which must also pass the checks of those that handed the turn on."""
    if len(agents) == 1:
        return agents[0]
    last = copy(agents[-1])
    last.handler = agents[0].handler
    for earlier in reversed(agents[:-1]):
        last.output_guardrails += earlier.output_guardrails
        last.approvers += earlier.approvers
        last.needs_approval += earlier.needs_approval
    return last
