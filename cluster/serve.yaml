# For `serve deploy cluster/serve.yaml` on a running cluster, or `serve run` on one machine.
# To swap the policy, change `policy` and deploy again. See docs/serving.md.
proxy_location: EveryNode
http_options:
  # Other machines get answers only if MASKED_TRADING_TOKEN is set where Ray's nodes start.
  # For them, write 0.0.0.0 here.
  host: 127.0.0.1
  port: 8000
  request_timeout_s: 30
controller_options:  # so that a stalled upload waits in the proxy, and takes no replica's place
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: rllib_masked_trading.workflows.serve.intake.proxy_middleware
logging_config:
  enable_access_log: false
applications:
  - name: masked-trading
    route_prefix: /
    import_path: rllib_masked_trading.workflows.serve.app:build
    args:
      policy: s3://my-bucket/runs/first  # or a folder that every node has
      replicas: 1
      max_replicas: 4
      cpus_per_replica: 0.25  # a swap waits until there is room for one more replica
