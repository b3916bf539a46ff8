# docker compose up --scale worker=4
# The status page is then at http://127.0.0.1:8080.
name: feedline

x-container: &container
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-member: &member
  <<: *container
  volumes: ["key:/var/lib/feedline/key:ro"]
  depends_on:
    dispatcher: {condition: service_healthy}

x-key: &key
  FEEDLINE_CREDENTIALS: /var/lib/feedline/key/cluster.pem

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

# The image has no curl, and urllib would send this through a proxy if Docker names one.
x-probe: &probe |
  import http.client, sys
  server = http.client.HTTPConnection("127.0.0.1", 8080)
  server.request("GET", sys.argv[1])
  sys.exit(server.getresponse().status != 200)

services:
  dispatcher:
    <<: *container
    command: [feedline, dispatcher]
    environment:
      <<: *key # The dispatcher makes the key when it first starts.
      FEEDLINE_HOST: 0.0.0.0
      FEEDLINE_HTTP_HOST: 0.0.0.0
      FEEDLINE_HTTP_PORT: "8080"
      FEEDLINE_WORK_DIR: /var/lib/feedline/journal
    volumes: ["key:/var/lib/feedline/key", "journal:/var/lib/feedline/journal"]
    # The page asks for no key, so only this machine may see it.
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *probe, /healthz]
    restart: unless-stopped

  worker:
    <<: *member
    command: [feedline, worker]
    environment:
      <<: *key
      FEEDLINE_DISPATCHER: dispatcher:5050
      FEEDLINE_HOST: 0.0.0.0
      FEEDLINE_HTTP_PORT: "8080"
      FEEDLINE_PROCESSES: "1" # Or else each replica would take every core of the machine.
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *probe, /readyz]
    stop_grace_period: 15s # A worker drains for up to 10 s.
    restart: unless-stopped

  trainer-0:
    <<: *member
    command: [python, examples/shared_job.py, --rank, "0", --ranks, "2"]
    environment: &trainer
      <<: *key
      FEEDLINE_ADDRESS: dispatcher:5050

  trainer-1:
    <<: *member
    command: [python, examples/shared_job.py, --rank, "1", --ranks, "2"]
    environment: *trainer

volumes:
  key:
  journal:
