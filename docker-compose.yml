# docs/deployment.md lists the variables.

x-hardened: &hardened
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Nodes exit with status 0 when training ends. The retry limit stops restarting a node that always fails to start.
  restart: on-failure:10

x-cellfed: &cellfed
  <<: *hardened
  image: ${CELLFED_IMAGE:-cellfed:local}-server # without torch
  pull_policy: never
  tmpfs: [/tmp]

x-server: &server
  <<: *cellfed
  image: ${CELLFED_SERVER_IMAGE:-${CELLFED_IMAGE:-cellfed:local}-server}

x-checked: &checked
  interval: 3s
  timeout: 15s
  retries: 5
  start_period: 10m # the central node first loads the data, which may include a download

services:
  # Builds the server image, and generates the keys unless they exist.
  keys:
    <<: *cellfed
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        TORCH: "no"
    command: cellfed keys
    restart: "no"
    network_mode: none
    volumes:
      - central-keys:/keys/central
      - manager-keys:/keys/manager
      - subnode-keys:/keys/subnode
      - redis-keys:/keys/redis

  redis:
    <<: *hardened
    image: redis:7
    user: "10001:10001" # the owner of the keys
    command: >-
      redis-server /keys/redis/redis.conf --save "" --port 0 --tls-port 6379 --tls-auth-clients no
      --tls-cert-file /keys/redis/certificate.pem --tls-key-file /keys/redis/private_key.pem
    volumes:
      - redis-keys:/keys/redis:ro
    healthcheck:
      test: >-
        REDISCLI_AUTH=$$(cut -d ' ' -f 2 /keys/redis/redis.conf)
        redis-cli --tls --cacert /keys/redis/authority.pem ping | grep -q PONG
      interval: 3s
      retries: 10
      start_period: 5m
    depends_on:
      keys: { condition: service_completed_successfully }

  ai-mgmt-node:
    <<: *server
    command: cellfed ai-mgmt-node --listen 0.0.0.0:50052 --metrics 0.0.0.0:9464
    expose: [50052, 9464]
    volumes:
      - manager-keys:/keys/manager:ro
      - manager-state:/state
    healthcheck:
      <<: *checked
      test: [CMD, cellfed, health, "127.0.0.1:50052"]
    depends_on:
      keys: { condition: service_completed_successfully }

  central-node:
    <<: *server
    command: >-
      cellfed central-node "${CELLFED_SCENARIO:-positioning}" --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --manager ai-mgmt-node:50052 --redis rediss://redis:6379
    environment:
      # The minimum round duration leaves time to observe the run and attach subnodes.
      CELLFED_SET: federation.subnodes=${CELLFED_SUBNODES:-6} federation.min_round_s=5 ${CELLFED_SET:-}
    expose: [50051, 9464]
    volumes:
      - central-keys:/keys/central:ro
      - central-state:/state
      - runs:/runs
    healthcheck:
      <<: *checked
      test: [CMD, cellfed, health, "127.0.0.1:50051"]
    depends_on:
      redis: { condition: service_healthy }
      ai-mgmt-node: { condition: service_healthy }

  subnode:
    <<: *cellfed
    image: ${CELLFED_IMAGE:-cellfed:local}
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: cellfed subnode --central central-node:50051 --wait 30
    deploy:
      replicas: ${CELLFED_SUBNODES:-6}
    volumes:
      - subnode-keys:/keys/subnode:ro
      # A shared volume, because a shard's state must be available to the next replica that leases the shard.
      - subnode-state:/state
    depends_on:
      central-node: { condition: service_healthy }

  viewer:
    <<: *server
    command: cellfed view --host 0.0.0.0 --port 8080
    ports:
      - 127.0.0.1:${CELLFED_VIEWER_PORT:-8080}:8080
    # The viewer has no authentication, so it is not connected to the subnodes' network.
    networks: [viewer]
    volumes:
      - runs:/runs:ro
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:8080/healthz')"]
      interval: 10s
    depends_on:
      keys: { condition: service_completed_successfully }

  # Started by `--profile serve`. It serves the newest run's active models, over TLS and with a token.
  model-server:
    <<: *cellfed
    image: ${CELLFED_IMAGE:-cellfed:local}
    profiles: [serve]
    command: cellfed serve --host 0.0.0.0 --port 8000
    ports:
      - 127.0.0.1:${CELLFED_SERVING_PORT:-8000}:8000
    networks: [viewer]
    volumes:
      - runs:/runs:ro
      - serving-state:/state
    depends_on:
      subnode: { condition: service_started }

networks:
  viewer:

volumes:
  runs:
  central-keys:
  manager-keys:
  subnode-keys:
  redis-keys:
  central-state:
  manager-state:
  subnode-state:
  serving-state:
