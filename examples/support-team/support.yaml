extends: defaults.yaml
name: support
description: Answers a question about how to set up or repair a product.
system_message: ${file:prompts/support.md}
tools: [team_tools.manual]
