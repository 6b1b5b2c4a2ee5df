extends: defaults.yaml
name: billing
description: Takes over questions about invoices and refunds.
system_template: ${file:prompts/billing.md}
tools: [team_tools.invoices, team_tools.refund]
needs_approval: [refund]
chat_memory: true
