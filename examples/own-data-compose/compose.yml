# An override file for docker-compose.yml, so its paths are relative to the repository root.

x-common: &common ./examples/own-data-compose/common:/data:ro

services:
  central-node:
    command: >-
      cellfed central-node /data/path-loss.toml --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379
    environment:
      CELLFED_SET: federation.min_round_s=5 ${CELLFED_SET:-}
    volumes: [*common]

  subnode:
    deploy:
      replicas: 4 # one per site
    volumes: [*common]

  # Starts only when named on the command line. No other container mounts its data file.
  harbour:
    profiles: [harbour]
    image: ${CELLFED_IMAGE:-cellfed:local}
    pull_policy: never
    command: cellfed subnode --central central-node:50051 --wait 30 --data /private/harbour.csv
    init: true
    restart: on-failure:10
    volumes:
      - ./examples/own-data-compose/private:/private:ro
      - subnode-keys:/keys/subnode:ro
      - harbour-state:/state

volumes:
  harbour-state:
