# docker compose up -d --wait
#   redis://127.0.0.1:6379/0
# docker compose --profile sentinel up -d --wait
#   redis+sentinel://127.0.0.1:26379,127.0.0.1:26380,127.0.0.1:26381/main
# docker compose --profile cluster up -d --wait
#   redis+cluster://127.0.0.1:7001,127.0.0.1:7002,127.0.0.1:7003
#
# Sentinel and Cluster tell clients their nodes' addresses, so those must also work from the
# host. The nodes of each profile therefore share one network stack, in which 127.0.0.1:PORT
# means what it does on the host. No port is open to other machines, and there is no password.
name: redis-saver

x-base: &base
  image: redis:8
  user: redis
  restart: unless-stopped

x-server: &server
  <<: *base
  healthcheck:
    test: [CMD-SHELL, 'redis-cli -p "$$PORT" ping | grep -q PONG']
    interval: 2s
    timeout: 2s
    retries: 30

x-data-node: &data-node
  <<: *server
  # A node's role goes in a file that it can rewrite, so a restart does not undo a failover.
  command:
    - sh
    - -c
    - >-
      test -f redis.conf || echo "$$FIRST_CONFIG" > redis.conf;
      exec redis-server redis.conf --port "$$PORT" --protected-mode no
      --appendonly yes --appendfsync always
      --maxmemory-policy noeviction --lazyfree-lazy-expire yes

# Owns a profile's network stack, so that any node can be stopped without the others.
x-network: &network
  <<: *base
  init: true
  command: [sleep, infinity]

x-in-sentinel-group: &in-sentinel-group
  profiles: [sentinel]
  network_mode: service:sentinel-network

x-sentinel: &sentinel
  <<: [*server, *in-sentinel-group]
  depends_on:
    replica: {condition: service_healthy}
  # A Sentinel keeps its state in its configuration file, so that is written only once.
  command:
    - sh
    - -c
    - |
      test -f sentinel.conf || cat > sentinel.conf <<END
      sentinel monitor main 127.0.0.1 6380 2
      sentinel down-after-milliseconds main 5000
      sentinel failover-timeout main 15000
      END
      exec redis-server sentinel.conf --sentinel --port "$$PORT"

x-in-cluster: &in-cluster
  profiles: [cluster]
  network_mode: service:cluster-network

x-cluster-config: &cluster-config |
  cluster-enabled yes
  cluster-node-timeout 5000

services:
  redis:
    <<: *data-node
    environment: {PORT: 6379}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: [redis:/data]

  sentinel-network:
    <<: *network
    profiles: [sentinel]
    ports: ["127.0.0.1:6380-6381:6380-6381", "127.0.0.1:26379-26381:26379-26381"]
  primary:
    <<: [*data-node, *in-sentinel-group]
    environment: {PORT: 6380}
    volumes: [primary:/data]
  replica:
    <<: [*data-node, *in-sentinel-group]
    environment: {PORT: 6381, FIRST_CONFIG: replicaof 127.0.0.1 6380}
    volumes: [replica:/data]
  sentinel-1:
    <<: *sentinel
    environment: {PORT: 26379}
    volumes: [sentinel-1:/data]
  sentinel-2:
    <<: *sentinel
    environment: {PORT: 26380}
    volumes: [sentinel-2:/data]
  sentinel-3:
    <<: *sentinel
    environment: {PORT: 26381}
    volumes: [sentinel-3:/data]

  cluster-network:
    <<: *network
    profiles: [cluster]
    ports: ["127.0.0.1:7001-7006:7001-7006"]
  cluster-1:
    <<: [*data-node, *in-cluster]
    environment: {PORT: 7001, FIRST_CONFIG: *cluster-config}
    volumes: [cluster-1:/data]
  cluster-2:
    <<: [*data-node, *in-cluster]
    environment: {PORT: 7002, FIRST_CONFIG: *cluster-config}
    volumes: [cluster-2:/data]
  cluster-3:
    <<: [*data-node, *in-cluster]
    environment: {PORT: 7003, FIRST_CONFIG: *cluster-config}
    volumes: [cluster-3:/data]
  cluster-4:
    <<: [*data-node, *in-cluster]
    environment: {PORT: 7004, FIRST_CONFIG: *cluster-config}
    volumes: [cluster-4:/data]
  cluster-5:
    <<: [*data-node, *in-cluster]
    environment: {PORT: 7005, FIRST_CONFIG: *cluster-config}
    volumes: [cluster-5:/data]
  cluster-6:
    <<: [*data-node, *in-cluster]
    environment: {PORT: 7006, FIRST_CONFIG: *cluster-config}
    volumes: [cluster-6:/data]
  # Joins the nodes the first time. It then stays up, because `--wait` takes an exit for a failure.
  cluster:
    <<: [*network, *in-cluster]
    depends_on:
      cluster-1: {condition: service_healthy}
      cluster-2: {condition: service_healthy}
      cluster-3: {condition: service_healthy}
      cluster-4: {condition: service_healthy}
      cluster-5: {condition: service_healthy}
      cluster-6: {condition: service_healthy}
    command:
      - sh
      - -ec
      - |
        redis-cli -p 7001 cluster info | grep -q cluster_slots_assigned:16384 ||
          redis-cli --cluster create $$(seq -f 127.0.0.1:%g 7001 7006) \
            --cluster-replicas 1 --cluster-yes
        exec sleep infinity
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 7001 cluster info | grep -q cluster_state:ok"]
      interval: 2s
      timeout: 2s
      retries: 30

volumes:
  redis:
  primary:
  replica:
  sentinel-1:
  sentinel-2:
  sentinel-3:
  cluster-1:
  cluster-2:
  cluster-3:
  cluster-4:
  cluster-5:
  cluster-6:
