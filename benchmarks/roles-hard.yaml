# The language-model testbed in rooms twice as large, where a group's paths seldom meet.
extends: roles.yaml
env:
  options: {receptacles: 12, objects: 6}
  max_steps: 30
