extends: triage.yaml
chat_memory:
  persistent_store: sqlite:///team.db
