# A policy behind the Service masked-trading-policy-serve-svc, port 8000. Needs KubeRay 1.7.
# Replace the image with your own build of cluster/Dockerfile, and first make the clients' token:
#   kubectl create secret generic masked-trading-clients --from-literal=token=$(openssl rand -hex 32)
# To swap the policy, change `policy` and apply again. See docs/serving.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: masked-trading-policy
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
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
          policy: s3://my-bucket/runs/first
          replicas: 2
          max_replicas: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # guards Ray itself; the clients' token is another
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps replicas off the head
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: masked-trading:cpu
              env:  # on every node, since Serve may build the application on any
                - name: MASKED_TRADING_TOKEN
                  valueFrom:
                    secretKeyRef: {name: masked-trading-clients, key: token}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8  # room for old and new replicas together, during a swap
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: masked-trading:cpu
                env:
                  - name: MASKED_TRADING_TOKEN
                    valueFrom:
                      secretKeyRef: {name: masked-trading-clients, key: token}
                resources:
                  requests: {cpu: "2", memory: 8Gi}
                  limits: {cpu: "2", memory: 8Gi}
