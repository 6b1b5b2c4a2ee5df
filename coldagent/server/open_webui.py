"""What Open WebUI sends besides its users' messages."""

from starlette.datastructures import Headers

from coldagent.server.waiting import Message, text_in

USER_HEADER = "x-openwebui-user-id"
CHAT_HEADER = "x-openwebui-chat-id"
TASK_HEADER = "x-openwebui-task"

# By default, only the prompt tells a background request from a user's. "### Task:" is not enough,
# because a user's question about a document starts that way too.
_TASK_OPENINGS = (
    "### Task:\nGenerate a concise title",
    "### Task:\nGenerate a concise, 3-5 word title",
    "### Task:\nGenerate 1-3 broad tags",
    "### Task:\nGenerate a detailed prompt for a",
    "### Task:\nPredict 3-5 useful messages",
    "### Task:\nSuggest 3-5 relevant follow-up",
    "### Task:\nAnalyze the chat history to determine",
    "### Task:\nYou are an autocompletion system",
    "### Task:\nSummarize the conversation history that will be compacted",
    "Your task is to reflect the speaker's likely facial expression",
    "You have been provided with a set of responses from various models",
)


def is_background(headers: Headers, messages: list[Message]) -> bool:
    if headers.get(TASK_HEADER):
        return True
    if not messages or len(messages) > 2:
        return False
    first, last = text_in(messages[0]), text_in(messages[-1])
    chooses_tools = first.startswith("Available Tools: ") and last.startswith(
        ("Query:", "History:")
    )
    return chooses_tools or last.startswith(_TASK_OPENINGS)


def is_compacted(messages: list[Message]) -> bool:
    """Whether a summary in the system message stands for the chat's earlier turns."""
    return any(
        message["role"] == "system" and "[CONVERSATION SUMMARY]" in text_in(message)
        for message in messages
    )
