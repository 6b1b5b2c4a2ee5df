extends: triage.yaml
chat_model:
  fallbacks:
    - {provider: openai, model_name: gpt-5-mini, timeout: 30}
chat_memory:
  persistent_store: ${REDIS_URL}
  encryption_key: ${TEAM_ENCRYPTION_KEY}
  redact: true
  ttl: 2592000 # 30 days
