# Every setting, with its default. This file is compiled into the binary; yours needs only what differs:
#
#   skillgate serve --config my.yaml
#
# A flag wins over a variable, a variable over your file. A variable's name is the setting's path in capitals:
# `limits.request_body` is SKILLGATE_LIMITS_REQUEST_BODY. An unknown SKILLGATE_ variable stops the start.
# A running gateway takes up edits of your file. `skillgate config` says which settings need a restart.
# Relative paths start at the working directory.
# Durations read like 250ms, 15s or 24h (a bare number is seconds), sizes like 64 KiB or 8 MiB.

# Directories to scan for skills. When two skills share a name, the earlier directory wins.
skills: [./skills]

# Repositories that are pulled and served like directories, after those above.
#   - {url: "https://git.example/skills.git", ref: main, path: skills, interval: 1m}
git: []

# Until a key or an OIDC issuer exists, only a loopback address is accepted.
listen: 127.0.0.1:8080

# Snapshots, environments, the skills' own data and the SQLite database.
state_dir: ./.skillgate

# postgres://user:password@host/database?sslmode=verify-full, or sqlite:PATH. Unset: SQLite in the state directory.
database_url: null

# A first key with every role, for the caller `admin`. At least 16 characters.
admin_key: null

# Keys the HMACs of idempotency keys, arguments and approvals. Unset: generated once and kept in the database.
# A gateway refuses to start with another value than the database was first used with.
fingerprint_key: null

# This replica's name in records and in /skills/{name}. Unset: the host name and port.
replica: null

log:
  # error, warn, info or debug, or a `tracing` filter. From info on, each request has a line.
  level: info
  # json, text, or auto: text on a terminal and JSON elsewhere.
  format: auto

database:
  # Connections to Postgres, or readers of SQLite.
  connections: 8
  # How long one operation may take before the call is answered with `store_unavailable`.
  timeout: 5s

http:
  # Further connections wait in the kernel's backlog.
  max_connections: 4096
  # How long a connection may stay idle, take to send its headers, or leave a reply unread.
  idle_timeout: 75s
  # How long a request's body may take to arrive. An upload gets this long for each 256 KiB.
  body_timeout: 30s
  # After SIGTERM, how long to keep serving with /readyz failing, so that a load balancer can react.
  shutdown_delay: 0s
  # After that, how long running calls get to finish.
  drain_timeout: 60s
  # Origins whose pages may call the gateway, such as https://app.example. Empty: CORS is off.
  cors_origins: []
  # The gateway's address as MCP clients know it, such as https://skillgate.example. Null: each request's headers say it.
  public_url: null

limits:
  # What requests, results and the cache may hold together. Work that does not fit waits, and is then `overloaded`.
  memory: 320 MiB
  request_body: 8 MiB
  # Levels of JSON or YAML. At most 100.
  nesting: 64
  # Objects, lists, texts, numbers, booleans and nulls in one request, or in one call's arguments with their defaults.
  values: 1000000
  turn_calls: 128
  # Calls inside each other, through pipelines and `context.call`. The first counts too.
  call_depth: 8
  # Items of one `for_each`.
  for_each: 1000
  # All the steps and nested calls below one call.
  child_calls: 10000
  # How often one call may use `context.complete`, in all its attempts.
  completions: 200
  # The results of skills with `cache`, on each replica.
  cache: 64 MiB
  # One result, or all the files that one script produces.
  result: 16 MiB
  # One file that is uploaded or attached. The files that one call is given, or produces, may be ten times this.
  file: 100 MiB
  # All the stored files of one project. What a possible write produces counts, but is never refused.
  project_files: 10 GiB
  # Output kept from one call.
  logs: 64 KiB
  manifest: 1 MiB
  skill_size: 256 MiB
  skill_files: 20000
  # An OpenAPI document with the files that it refers to, or an MCP server's list of tools.
  definitions: 32 MiB
  # Sessions with remote MCP servers, on each replica. `workers.max` bounds those with local ones.
  mcp_sessions: 1024
  # In a turn or over MCP, a longer result reaches the model as a digest. A manifest's `result_chars` overrides it.
  result_chars: 20000
  # A tool's description, with its scenes, negative examples and cautions.
  description_chars: 1024

scan:
  # The skill directories are always polled, because NFS and Docker Desktop send no events.
  interval: 1s
  # Also scan as soon as the file system reports a change.
  events: true
  # A changed skill loads once its files have been still for this long.
  settle: 250ms
  # How long /readyz waits for skills that are still `preparing` after the first scan.
  ready_timeout: 30s
  # How often a remote MCP server's tools, or an OpenAPI document at a URL, are read again.
  remote_interval: 1m
  # Snapshots and environments that nothing uses are deleted after this long.
  keep_unused: 10m

calls:
  # One attempt, for a skill that states no `timeout`.
  timeout: 15s
  # Further attempts of a read that states no `retries`.
  retries: 2
  # The pause before the first retry. It doubles each time, with jitter.
  retry_delay: 100ms
  # Calls that run at once on this replica. One skill or one caller gets at most three quarters of them.
  max_running: 4096
  # Calls that wait for a slot. One skill or one caller gets at most half the places, and one pair of them a quarter.
  max_queued: 4096
  # How long a call waits for a slot or a worker before it is `overloaded`.
  queue_timeout: 10s
  # How long a repeat waits for the first call under its key before it is `in_progress`.
  key_wait: 3s
  # How long after a write with no key the same call over MCP is refused as `repeated_call`.
  repeat_window: 5m
  # An MCP client that takes tasks gets one for a call that has not ended after this long.
  task_after: 1s
  # A running write whose gateway has been silent for this long is `outcome_unknown`.
  lease: 30s

# The services that skills name in `depends_on`, on each replica. After `failures` attempts in a row have failed, calls
# are refused for `pause`. One that is not listed has these values. `name` may be a glob, and the first that fits is used.
#   - {name: warehouse, concurrency: 64, failures: 5, pause: 10s}
upstreams: []

routing:
  # A model's name on the hub, a folder, the model to ask `endpoint` for, or `none` to route by words alone.
  # Nothing is downloaded or loaded until the first request is routed.
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  # An OpenAI-compatible API that embeds in place of this process, such as https://api.example/v1.
  endpoint: null
  # The most texts in one request to it. If it refuses that many, it gets fewer.
  batch: 32
  hub: https://huggingface.co
  # Sent to the endpoint, or else to the hub.
  api_key: null
  # Downloaded models and the skills' vectors. Unset: `models` in the state directory.
  cache_dir: null
  # Prepare the model at the start instead.
  preload: false
  # Learn from the requests that a call in the same conversation confirms, for as long as `retention.questions` keeps them.
  learn: true
  # The score from 0 to 1 below which a request is `unknown`. Unset: it adapts to the best skill's examples.
  threshold: null
  # How long a request waits for its vector before it is routed by words alone.
  timeout: 2s
  # For models that were trained with them, such as "query: " and "passage: ".
  query_prefix: ""
  skill_prefix: ""

# What a new revision must pass before it replaces the one that serves.
gate:
  enabled: true
  # The percentage of a read's `arguments` cases in its evals.yaml.
  min_pass: 95
  # The project whose secrets and settings those cases run with.
  project: default
  # Hold a revision that takes other skills' questions, or breaks its callers without a major version. Else they warn.
  hold_regressions: false
  hold_breaking: false

workers:
  # Interpreters, by name or path.
  python: python3
  node: node
  # Processes of one skill that states no number as its `concurrency`. Each serves the skill's `calls_per_worker` at once.
  # Each further project that calls the skill adds one worker.
  per_skill: 8
  # Processes of all skills. Local MCP servers may have as many again.
  max: 64
  # An idle worker, or an idle session with an MCP server, is ended after this long.
  idle_timeout: 5m
  # How long a skill's code may take to import, and an MCP server or an OpenAPI URL to give its tools.
  start_timeout: 30s

dependencies:
  # Unset: the installer's own default.
  python_index: null
  npm_registry: null
  # A directory of wheels. With no `python_index`, nothing else is consulted.
  wheelhouse: null
  install_timeout: 10m
  # How long a script waits for packages that are still being installed. It then runs if its own are ready, or else its
  # caller is told to try again.
  install_wait: 30s
  # Packages for every script of an instruction skill. What a skill declares itself wins over them.
  base_packages:
    # Such as [python-docx, "pypdf>=5"].
    python: []
    # Such as [docx@9, pptxgenjs].
    npm: []

sandbox:
  # on: confine skills as far as the kernel can. required: refuse to start if it cannot do all of it. off.
  mode: "on"
  memory: 2 GiB
  file_size: 1 GiB
  open_files: 1024
  # Offer skillgate_run_script even when there is no sandbox.
  unconfined_scripts: false
  # Paths that a skill may use if its manifest also lists them under `permissions`.
  #   - {path: /srv/reports, write: true, skills: ["report:*"], projects: [finance]}
  paths: []

# Secrets that a skill gets if its manifest also names them. A file is read again when it changes.
# Without `projects`, a grant holds for all of them. The first grant that fits is used.
#   - {name: WAREHOUSE_TOKEN, env: WAREHOUSE_TOKEN, skills: ["inventory:*"]}
#   - {name: SMTP_PASSWORD, file: /run/secrets/smtp, skills: [email_send], projects: [support]}
# With `header`, the value is the end user's own, and comes with each request.
#   - {name: CRM_TOKEN, header: X-User-Token, skills: ["crm:*"]}
# With `oauth`, it is a token that the gateway gets with the client credentials grant, and renews.
#   - name: ERP_TOKEN
#     skills: [erp]
#     oauth:
#       token_url: https://login.example/token
#       client_id: gate
#       client_secret_env: ERP_SECRET   # or client_secret_file
#       client_auth: null               # client_secret_basic or client_secret_post. Unset: whichever works
#       scope: erp                      # text or a list, as is `resource`
#       audience: null
#       resource: null
#       ca_file: null                   # PEM certificates to trust, in place of the system's
secrets: []

# Values for `context.settings`. All entries that fit are merged, and later ones win.
#   - {skills: [translate], projects: [legal], values: {glossary: {tort: 侵权}}}
settings: []

# Models for prompt skills and `context.complete`. A skill that names none gets the first that it may use.
#   - name: small
#     provider: openai            # any server with Chat Completions. Or openai-responses, or anthropic
#     url: https://llm.example/v1 # unset: the provider's own
#     model: MODEL                # the endpoint's name for it
#     api_key_env: LLM_KEY        # or api_key_file, or neither
#     skills: ["*"]               # the skills that may use it. `projects` narrows that further
#     timeout: 2m                 # for one completion, with its repair
#     max_tokens: null            # in one reply. Unset: 16000 for Anthropic, or else the model's own
#     effort: null                # how much it reasons, in its provider's words
#     concurrency: 16             # completions at once, on each replica
#     structured_output: true     # also send an answer's schema for the server to enforce
models: []

# Issuers whose bearer tokens are accepted.
#   - issuer: https://login.example
#     audience: skillgate
#     jwks_url: null            # unset: found through the issuer's discovery document
#     ca_file: null             # PEM certificates to trust when fetching the keys, in place of the system's
#     token_file: null          # a bearer token for fetching the keys, as Kubernetes wants. It may rotate
#     roles_claim: roles        # a claim's name, or a JSON pointer such as /realm_access/roles
#     roles: {bots: [agent]}    # claim value to roles. Unset: the values are the roles' own names
#     project_claim: project
#     allow_claim: null         # a claim that lists skill globs
#     user_claim: null          # a claim that names the end user, who cannot act for another. With `scopes`: sub
#     scopes: []                # what an MCP client asks for when its user signs in
#     refresh: 10m              # how long the keys are cached
oidc: []

# Calls allowed on each replica. `per` is caller, skill, or both; `callers` and `skills` narrow a rule.
#   - {per: caller, calls: 600, every: 1m}
#   - {per: skill, skills: [email_send], calls: 10, every: 1m}
rate_limits: []

# Rules on a call's arguments and on who makes it. `then` is deny or require_approval. A `when` that cannot be evaluated
# counts as true. `projects` and `callers` narrow a policy, and `message` is what a refusal tells the model.
#   - {name: own-orders, skills: ["orders:*"], when: params.user != context.on_behalf_of, then: deny}
policies: []

# The most that calls may add up to within any period of `every`, on all replicas together.
#   - name: daily-credit
#     skills: [credit]          # `projects` and `callers` narrow it further
#     sum: params.amount        # unset: each call spends 1. For models' tokens: usage.total_tokens
#     max: 1000
#     every: 24h
#     per: project              # or caller, or user
#     warn_at: 80%              # from here on the log, the metrics and the console warn
#     notify: false             # also post that warning to `approvals.webhook_url`
budgets: []

approvals:
  expires_after: 1h
  # Callers whose MCP client asks its user to approve a call. List only clients that show the form to a person.
  elicit_from: []
  # Told of each new approval and each decision, signed with `webhook_secret`.
  webhook_url: null
  webhook_secret: null
  # More types of events to send there, such as `call.resolved` or `key.*`.
  webhook_events: []

# Findings of the injection scan that you have read and accept, each for one revision.
#   - {skill: phishing_trainer, revision: 3f2a9c1d0b7e5a64, rule: instruction-override}
accepted_findings: []

retention:
  # Sent keys, and the business keys of writes with no effect. A key whose call is in doubt is kept until someone resolves it.
  keys: 24h
  # Reads' results above 64 KiB. The record keeps a digest. What a possible write produced stays with its record.
  results: 7d
  # Uploads, and the files that reads produce. A file that a possible write was given or produced stays with its record.
  files: 7d
  # The text of routed requests. With 0, none is stored.
  questions: 30d
  # Unset: records are never deleted.
  records: null
  # How many of each skill's latest revisions keep their files in the database, and so can be pinned.
  revisions: 10
  # How often expired rows are deleted.
  interval: 1m

# A value here wins over the standard OTEL_ variables, which set everything else about traces.
telemetry:
  # A collector that takes OTLP over HTTP, such as http://collector:4318.
  # Unset: OTEL_EXPORTER_OTLP_TRACES_ENDPOINT or OTEL_EXPORTER_OTLP_ENDPOINT, if any.
  otlp_endpoint: null
  # Such as authorization=Bearer%20TOKEN,team=a. Unset: OTEL_EXPORTER_OTLP_TRACES_HEADERS or OTEL_EXPORTER_OTLP_HEADERS.
  otlp_headers: null
  # Unset: OTEL_SERVICE_NAME, or `service.name` in OTEL_RESOURCE_ATTRIBUTES, or skillgate.
  service_name: null
  # The share of calls with no `traceparent` that start a trace, from 0 to 1. A caller's own decision is followed.
  # Unset: OTEL_TRACES_SAMPLER, or all of them.
  sample: null
