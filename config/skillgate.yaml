# Every setting, with its default. This file is compiled into the binary, so your own file needs only what differs:
#
#   skillgate serve --config my.yaml
#
# A flag overrides an environment variable, and a variable overrides your file. A variable's name is the setting's path
# in capitals: `limits.request_body` is SKILLGATE_LIMITS_REQUEST_BODY. An unknown SKILLGATE_ variable is an error.
# A running gateway applies edits of your file. `skillgate config` shows which settings need a restart.
# Relative paths start at the working directory.
# Write durations like 250ms, 15s or 24h (a bare number is seconds), and sizes like 64 KiB or 8 MiB.

# The directories to scan for skills. When two skills have the same name, the one in the earlier directory wins.
skills: [./skills]

# Git repositories to pull and serve like directories. They rank after the directories in `skills`.
#   - {url: "https://git.example/skills.git", ref: main, path: skills, interval: 1m}
git: []

# The address and port to listen on. Until an API key or an OIDC issuer exists, it must be a loopback address.
listen: 127.0.0.1:8080

# The directory that holds snapshots of skills, their installed dependencies, their own data and the SQLite database.
state_dir: ./.skillgate

# The database, as `postgres://user:password@host/database?sslmode=verify-full` or `sqlite:PATH`. If it is unset, the
# gateway uses SQLite in the state directory.
database_url: null

# An API key with every role, for the caller `admin`. It must have at least 16 characters.
admin_key: null

# The secret for the HMACs of idempotency keys, arguments and approvals. If it is unset, the gateway generates one and
# keeps it in the database. The gateway refuses to start if the database was first used with a different one.
fingerprint_key: null

# This replica's name in records and in `/skills/{name}`. If it is unset, the name is the host name and port.
replica: null

log:
  # How much to log: `error`, `warn`, `info`, `debug` or a `tracing` filter. At `info`, each request gets a line.
  level: info
  # The log's format: `json`, `text` or `auto`. `auto` means text on a terminal and JSON elsewhere.
  format: auto

database:
  # The size of each of the two Postgres connection pools, or the number of SQLite readers.
  connections: 8
  # How long one database operation may take before the call fails with `store_unavailable`.
  timeout: 5s

http:
  # The most connections that are open at once. Further connections wait in the kernel's backlog.
  max_connections: 4096
  # How long a connection may stay idle, take to send its headers, or leave a response unread.
  idle_timeout: 75s
  # How long a request's body may take to arrive. A file upload gets this long for each 256 KiB.
  body_timeout: 30s
  # How long the gateway keeps serving after SIGTERM while `/readyz` fails, so that a load balancer can react.
  shutdown_delay: 0s
  # How long running calls get to finish after `http.shutdown_delay` has passed.
  drain_timeout: 60s
  # The origins whose web pages may call the gateway, such as `https://app.example`. An empty list turns CORS off.
  cors_origins: []
  # The gateway's address as MCP clients know it, such as `https://skillgate.example`. If it is unset, the gateway takes
  # the address from each request's headers.
  public_url: null

limits:
  # The memory that requests, results and the cache may use together, at least 16 MiB. Work that does not fit waits, and
  # then fails with `overloaded`.
  memory: 320 MiB
  # The largest request body. File uploads are limited by `limits.file` instead.
  request_body: 8 MiB
  # How many levels deep JSON, YAML or a skill's directories may nest, from 8 to 100.
  nesting: 64
  # The most JSON values in one request, or in one call's arguments with their defaults filled in. Every object, list,
  # string, number, boolean and null counts.
  values: 1000000
  # The most tool calls in one turn.
  turn_calls: 128
  # How deep calls may nest through pipelines and `context.call`, from 1 to 32. The outermost call counts as one level.
  call_depth: 8
  # The most items in one `for_each` step of a pipeline.
  for_each: 1000
  # The most steps and nested calls below one call, at all levels together.
  child_calls: 10000
  # How many times one call may use `context.complete`, over all its attempts.
  completions: 200
  # The size of each replica's cache for skills that set `cache`. It gets at most a fifth of `limits.memory`.
  cache: 64 MiB
  # The largest result of a call. It also limits the total size of the files that one script produces.
  result: 16 MiB
  # The largest file that can be uploaded or attached. The files that one call is given, or produces, may add up to ten
  # times this size.
  file: 100 MiB
  # The total size of one project's stored files. A file that a possible write produces counts, but is never refused.
  project_files: 10 GiB
  # How much of a skill's printed output is kept from one call.
  logs: 64 KiB
  # The largest manifest. The limit also applies to the text files that are read with it, such as a dependency list.
  manifest: 1 MiB
  # The total size of one skill's files.
  skill_size: 256 MiB
  # The most files in one skill.
  skill_files: 20000
  # The largest OpenAPI document, with the files that it refers to, and the largest tool list of an MCP server.
  definitions: 32 MiB
  # The most sessions with remote MCP servers on each replica. `workers.max` limits the sessions with local servers.
  mcp_sessions: 1024
  # The longest result, in characters, that a model gets whole in a turn or over MCP. It gets a digest of a longer one.
  # A manifest's `result_chars` overrides this.
  result_chars: 20000
  # The longest tool description, in characters, including its scenes, negative examples and cautions.
  description_chars: 1024

scan:
  # How often the skill directories are scanned. They are always polled, because NFS and Docker Desktop send no events.
  interval: 1s
  # Whether to also scan as soon as the file system reports a change.
  events: true
  # How long a changed skill's files must stay unchanged before the skill is loaded.
  settle: 250ms
  # How long `/readyz` waits for skills that are still `preparing` after the first scan.
  ready_timeout: 30s
  # How often the gateway fetches a remote MCP server's tools, or an OpenAPI document at a URL, again.
  remote_interval: 1m
  # How long snapshots and dependency environments are kept once nothing uses them.
  keep_unused: 10m

calls:
  # How long one attempt of a call may take, unless the skill sets `timeout`.
  timeout: 15s
  # How many times a failed read is retried, unless the skill sets `retries`. Possible writes are never retried.
  retries: 2
  # The pause before the first retry. It doubles with each retry, and has jitter.
  retry_delay: 100ms
  # The most calls that run at once on each replica. One skill or one caller gets at most three quarters of these slots.
  max_running: 4096
  # The most calls that wait for a slot. One skill or one caller gets at most half of the queue, and one caller's calls
  # to one skill get a quarter.
  max_queued: 4096
  # How long a call waits for a slot, a worker or memory before it fails with `overloaded`.
  queue_timeout: 10s
  # How long a request waits for a running call with the same idempotency key before it gets `in_progress`.
  key_wait: 3s
  # How long after a write with no key an identical call over MCP is refused with `repeated_call`.
  repeat_window: 5m
  # How long a call runs before an MCP client that supports tasks gets a task instead of the result.
  task_after: 1s
  # How long a replica may stay silent before its running writes are recorded as `outcome_unknown`. The minimum is 1s.
  lease: 30s

# Limits for the services that skills name in `depends_on`, counted on each replica. After `failures` attempts in a row
# have failed, calls are refused for `pause`. `name` may be a glob, and the first entry that matches is used. A service
# that is not listed gets the values in this example.
#   - {name: warehouse, concurrency: 64, failures: 5, pause: 10s}
upstreams: []

routing:
  # The embedding model: its name on the hub, a directory, or the model to request from `routing.endpoint`. `none`
  # routes by keywords alone. Nothing is downloaded or loaded until the first request is routed.
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  # An OpenAI-compatible API that computes the embeddings instead of the gateway, such as `https://api.example/v1`.
  endpoint: null
  # The most texts in one request to `routing.endpoint`. If the endpoint refuses that many, the gateway sends fewer.
  batch: 32
  # The Hugging Face hub, or a mirror of it, from which the model is downloaded.
  hub: https://huggingface.co
  # The API key for `routing.endpoint`. Without an endpoint, the key is sent to the hub.
  api_key: null
  # The directory for downloaded models and the skills' vectors. If it is unset, it is `models` in the state directory.
  cache_dir: null
  # Whether to load the model at startup instead of at the first routed request.
  preload: false
  # Whether the router learns from requests that a call in the same conversation confirms. It remembers each one for
  # `retention.questions`.
  learn: true
  # The score, from 0 to 1, below which a request is `unknown`. If it is unset, the threshold adapts to the examples of
  # the best skill.
  threshold: null
  # How long a request waits for its embedding before it is routed by keywords alone.
  timeout: 2s
  # Text to put before each request, for a model that was trained with a prefix such as "query: ".
  query_prefix: ""
  # Text to put before each of a skill's texts, for a model that was trained with a prefix such as "passage: ".
  skill_prefix: ""

# The gate checks a skill's new revision before it replaces the revision that is serving.
gate:
  # Whether a new revision must pass the gate before it replaces the revision that is serving.
  enabled: true
  # The percentage of the `arguments` cases in a read's `evals.yaml` that must pass.
  min_pass: 95
  # The project whose secrets and settings the gate's cases run with.
  project: default
  # Whether to hold back a revision that attracts other skills' test questions. If false, it only gets a warning.
  hold_regressions: false
  # Whether to hold back a revision that breaks its callers without a new major version. If false, it only gets a
  # warning.
  hold_breaking: false

workers:
  # The Python interpreter, by name or path.
  python: python3
  # The Node interpreter, by name or path.
  node: node
  # The most worker processes of one skill, unless its `concurrency` is a number. Each worker runs the skill's
  # `calls_per_worker` calls at once. Each further project that calls the skill adds one worker.
  per_skill: 8
  # The most processes of all skills together. Local MCP servers may have the same number again.
  max: 64
  # How long an idle worker, or an idle session with an MCP server, is kept.
  idle_timeout: 5m
  # How long a skill's code may take to import, and how long an MCP server or an OpenAPI URL may take to list its tools.
  start_timeout: 30s

dependencies:
  # The URL of the index for Python packages. If it is unset, the installer uses its own default.
  python_index: null
  # The URL of the registry for npm packages. If it is unset, npm uses its own default.
  npm_registry: null
  # A directory of Python wheels to install from. Unless `dependencies.python_index` is also set, no index is consulted.
  wheelhouse: null
  # How long the installation of one skill's dependencies may take.
  install_timeout: 10m
  # How long a script waits for packages that are still being installed. After that, it runs if its own packages are
  # ready. Otherwise its caller is told to try again.
  install_wait: 30s
  # The packages that every script of an instruction skill can use. A skill's own declarations take precedence.
  base_packages:
    # Python packages for every script of an instruction skill, such as `[python-docx, "pypdf>=5"]`. A skill's own
    # declarations take precedence.
    python: []
    # The npm packages for every script of an instruction skill, such as `[docx@9, pptxgenjs]`. A skill's own
    # declarations take precedence.
    npm: []

sandbox:
  # `on` confines skills as far as the kernel allows. `required` refuses to start if the kernel cannot enforce the whole
  # sandbox. `off` turns the sandbox off.
  mode: "on"
  # The most memory that one process of a skill may allocate, including its threads' stacks.
  memory: 2 GiB
  # The largest file that a skill's process may write. It also bounds the growth of a worker's temporary directory.
  file_size: 1 GiB
  # The most files and sockets that one process of a skill may have open.
  open_files: 1024
  # Whether to offer `skillgate_run_script` even when there is no sandbox.
  unconfined_scripts: false
  # Paths that a skill may use if its manifest also lists them under `permissions`.
  #   - {path: /srv/reports, write: true, skills: ["report:*"], projects: [finance]}
  paths: []

# Secrets that a skill gets if its manifest also names them. The first grant that matches is used, and a grant without
# `projects` applies to all projects. The value comes from a variable, or from a file that is read again when it
# changes.
#   - {name: WAREHOUSE_TOKEN, env: WAREHOUSE_TOKEN, skills: ["inventory:*"]}
#   - {name: SMTP_PASSWORD, file: /run/secrets/smtp, skills: [email_send], projects: [support]}
# With `header`, the value is the end user's own, and comes with each request.
#   - {name: CRM_TOKEN, header: X-User-Token, skills: ["crm:*"]}
# With `oauth`, the value is a token that the gateway gets with the client credentials grant, and renews.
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

# Values that skills read as `context.settings`. All entries that match are merged, and later entries win.
#   - {skills: [translate], projects: [legal], values: {glossary: {tort: 侵权}}}
settings: []

# The models for prompt skills and `context.complete`. A skill that names no model gets the first one that it may use.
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

# The OIDC issuers whose bearer tokens the gateway accepts.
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

# Limits on the rate of calls, counted on each replica. `per` is `caller`, `skill` or `both`. `callers` and `skills`
# narrow a rule.
#   - {per: caller, calls: 600, every: 1m}
#   - {per: skill, skills: [email_send], calls: 10, every: 1m}
rate_limits: []

# Rules on a call's arguments and its caller. `then` is `deny` or `require_approval`. A `when` that cannot be evaluated
# counts as true. `projects` and `callers` narrow a policy, and `message` is what a refusal tells the model.
#   - {name: own-orders, skills: ["orders:*"], when: params.user != context.on_behalf_of, then: deny}
policies: []

# Limits on what calls may add up to within any period of length `every`, counted over all replicas together.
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
  # How long after it was opened an approval expires, whether or not it has been decided.
  expires_after: 1h
  # The callers whose MCP client may ask its own user to approve a call. List only clients that show the form to a
  # person.
  elicit_from: []
  # The URL to which the gateway posts each new approval and each decision. It requires `approvals.webhook_secret`.
  webhook_url: null
  # The secret with which the gateway signs each webhook request.
  webhook_secret: null
  # Further types of events to post to `approvals.webhook_url`, such as `call.resolved` or `key.*`.
  webhook_events: []

# Findings of the injection scan that you have read and accepted. Each entry applies to one revision of one skill.
#   - {skill: phishing_trainer, revision: 3f2a9c1d0b7e5a64, rule: instruction-override}
accepted_findings: []

retention:
  # How long to keep the idempotency keys that callers send, and the business keys of writes that had no effect. The key
  # of a call that is in doubt is kept until someone resolves the call.
  keys: 24h
  # How long to keep a read's result that is larger than 64 KiB. After that, its record has only a digest. The result of
  # a possible write stays as long as its record.
  results: 7d
  # How long to keep uploads and the files that reads produce. A file that a possible write was given or produced stays
  # as long as its record.
  files: 7d
  # How long to keep the text of routed requests. With 0, the text is not stored.
  questions: 30d
  # How long to keep records, ended approvals and events. If it is unset, they are never deleted.
  records: null
  # How many of each skill's latest revisions keep their files in the database. Only those revisions can be pinned.
  revisions: 10
  # How often the gateway deletes expired data.
  interval: 1m

# These settings take precedence over the standard `OTEL_` variables, which configure everything else about traces.
telemetry:
  # The collector that receives traces as OTLP over HTTP, such as `http://collector:4318`. If it is unset, the gateway
  # uses `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT` or `OTEL_EXPORTER_OTLP_ENDPOINT`, and without those it exports no traces.
  otlp_endpoint: null
  # Headers for the collector, such as `authorization=Bearer%20TOKEN,team=a`. If it is unset, the gateway uses
  # `OTEL_EXPORTER_OTLP_TRACES_HEADERS` or `OTEL_EXPORTER_OTLP_HEADERS`.
  otlp_headers: null
  # The service's name in traces. If it is unset, the gateway uses `OTEL_SERVICE_NAME`, then `service.name` in
  # `OTEL_RESOURCE_ATTRIBUTES`, and then `skillgate`.
  service_name: null
  # The share of calls without a `traceparent` that start a trace, from 0 to 1. A call with a `traceparent` follows its
  # caller's decision. If it is unset, `OTEL_TRACES_SAMPLER` decides, and without that every call is traced.
  sample: null
