# An override file for docker-compose.yml, so its paths are relative to the repository root.

x-code: &code ./examples/own-policy:/code:ro

# A policy runs only on the central node. The other nodes need the plugin file only if it also defines a model, task,
# loss or aggregator.
x-with-plugins: &with-plugins
  environment:
    CELLFED_PLUGINS: /code/take_turns.py
  volumes: [*code]

services:
  central-node:
    command: >-
      cellfed central-node /code/turns.toml --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379
    volumes: [*code]
  ai-mgmt-node: *with-plugins
  subnode: *with-plugins
