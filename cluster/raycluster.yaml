# A standing cluster for `masked-trading submit`. Needs KubeRay 1.7; see docs/cluster.md.
# Replace both image names with your own builds of cluster/Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: masked-trading
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # KubeRay keeps the token in a Secret with the cluster's name
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # tells a job at once when it asks for more than the limits below
    idleTimeoutSeconds: 120
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # keeps runners and trials off the node where each job's driver runs
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: masked-trading:cpu
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-worker
              image: masked-trading:cpu
              resources:
                requests: {cpu: "8", memory: 16Gi}
                limits: {cpu: "8", memory: 16Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: masked-trading:gpu
              resources:
                requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
