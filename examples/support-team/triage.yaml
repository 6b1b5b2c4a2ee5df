extends: defaults.yaml
name: triage
description: The shop's front desk, which passes each customer to the right colleague.
system_template: ${file:prompts/triage.md}
chat_memory:
  max_tokens: 4000
  per_user: true
tools:
  - {agent: billing.yaml, handoff: true}
  - {agent: support.yaml}
