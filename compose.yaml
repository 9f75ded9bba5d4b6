# The proxy, Redis and one engine, chosen by profile:
#
#   docker compose --profile vllm up               one NVIDIA GPU
#   docker compose --profile sglang up             one NVIDIA GPU
#   docker compose --profile sglang-multinode up   two nodes, with one GPU each
#   THINKPROXY_BACKEND=http://HOST:PORT docker compose up    an engine that runs elsewhere
#
# MODEL                    the model to serve; set HF_TOKEN if it is gated
# PUBLISH                  the proxy's address on the host; set THINKPROXY_API_KEY before widening it
# THINKPROXY_API_KEY       the key that clients must send
# THINKPROXY_BACKEND_KEY   the key that the proxy sends, and that an engine started here demands

name: thinkproxy

x-engine: &engine
  ipc: host
  environment:
    HF_TOKEN:
  volumes:
    - models:/root/.cache/huggingface
  # Whichever engine runs answers at engine:8000, so the proxy's settings do not depend on the profile.
  networks:
    default:
      aliases: [engine]
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - >-
        import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8000);
        c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)
    interval: 15s
    timeout: 30s
    start_period: 30m # the first start downloads the model

x-sglang: &sglang
  <<: *engine
  image: lmsysorg/sglang:v1.0.1
  entrypoint: [python3, -m, sglang.launch_server]

x-if-running: &if-running
  condition: service_healthy
  required: false

services:
  proxy:
    build: .
    stop_grace_period: 30s # longer than the proxy's own shutdown_grace
    ports:
      - "${PUBLISH:-127.0.0.1:8080}:8080"
    environment:
      THINKPROXY_BACKEND: ${THINKPROXY_BACKEND:-http://engine:8000}
      THINKPROXY_REDIS: redis://redis:6379
      THINKPROXY_API_KEY: ${THINKPROXY_API_KEY:-}
      THINKPROXY_BACKEND_KEY: ${THINKPROXY_BACKEND_KEY:-}
    depends_on:
      redis:
        condition: service_healthy
      vllm: *if-running
      sglang: *if-running
      sglang-node0: *if-running
    restart: unless-stopped

  # It has no password, so it must not be published on the host.
  redis:
    image: redis:8-alpine
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
    restart: unless-stopped

  vllm:
    <<: *engine
    profiles: [vllm]
    image: vllm/vllm-openai:v0.35.0
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:-Qwen/Qwen3-0.6B}
      - --host=0.0.0.0
      - --port=8000
    environment:
      HF_TOKEN:
      VLLM_API_KEY: ${THINKPROXY_BACKEND_KEY:-}

  sglang:
    <<: *sglang
    profiles: [sglang]
    command:
      - --model-path=${MODEL:-Qwen/Qwen3-0.6B}
      - --host=0.0.0.0
      - --port=8000
      - --api-key=${THINKPROXY_BACKEND_KEY:-}

  # One model split over two nodes. Here both are containers on one host. On two machines, run one
  # command on each, with host networking and --dist-init-addr set to the address of rank 0.
  sglang-node0:
    <<: *sglang
    profiles: [sglang-multinode]
    command:
      - --model-path=${MODEL:-Qwen/Qwen3-0.6B}
      - --host=0.0.0.0
      - --port=8000
      - --api-key=${THINKPROXY_BACKEND_KEY:-}
      - --tp-size=2
      - --nnodes=2
      - --node-rank=0
      - --dist-init-addr=sglang-node0:20000
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  sglang-node1:
    <<: *sglang
    profiles: [sglang-multinode]
    command:
      - --model-path=${MODEL:-Qwen/Qwen3-0.6B}
      - --port=8000
      - --tp-size=2
      - --nnodes=2
      - --node-rank=1
      - --dist-init-addr=sglang-node0:20000
    # No alias: ranks above 0 answer health checks but serve no API.
    networks: [default]
    # Started, not healthy: rank 0 turns healthy only once this node has joined.
    depends_on: [sglang-node0]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }

volumes:
  models:
