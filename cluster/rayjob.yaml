# One training on a cluster that exists only for it. Needs KubeRay 1.7; see docs/cluster.md.
# Replace the image names and the bucket, and give the head pod access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: masked-trading-train
spec:
  # With --resume, a retry goes on from the last checkpoint in the bucket.
  entrypoint: >-
    masked-trading train sp500
    --set run.runners=2 --set run.gpus_per_runner=0.5
    --set run.learners=1 --set run.gpus_per_learner=1
    --out s3://your-bucket/runs/sp500 --resume
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps runners off the node where the driver runs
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
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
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
