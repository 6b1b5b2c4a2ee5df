# What every agent shares, in every environment.
chat_model:
  provider: openai
  model_name: ${TEAM_MODEL:-gpt-5-nano}
  timeout: 30
max_tool_rounds: 5
