extends: agent.yaml
env: {name: examples/sql/env.py, context: conversation, reply: tools}
