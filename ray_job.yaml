# One command on Kubernetes, on a Ray cluster that ends with it. It needs KubeRay 1.6 or newer.
# Fill in every REPLACE_..., then run `kubectl create -f ray_job.yaml`. docs/guides/cluster.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: couplformer
spec:
  # With the window, a node's disk need not hold its share of the data.
  entrypoint: couplformer train imagenet data.path=s3://REPLACE_BUCKET/imagenet data.shuffle_window=65536 ray.workers=16
  backoffLimit: 2  # each retry gets a new cluster, and continues the run from its newest checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # as in the image
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it drives and tracks; no worker can land on it
      template:
        spec:
          serviceAccountName: &account REPLACE_SERVICE_ACCOUNT
          containers:
            - name: ray-head
              image: &image REPLACE_IMAGE
              env:
                - {name: COUPLFORMER_STORAGE, value: "s3://REPLACE_BUCKET/runs"}
                - {name: MLFLOW_TRACKING_URI, value: REPLACE_MLFLOW_URI}
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "8000000000"  # batches do not pass through it, and it shares /dev/shm with the loaders
        template:
          spec:
            serviceAccountName: *account
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env:
                  - {name: COUPLFORMER_CACHE, value: /cache}
                resources:
                  requests: &worker {cpu: "88", memory: 900Gi, nvidia.com/gpu: "8"}
                  limits: *worker
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: cache, mountPath: /cache}
            volumes:
              # A container's own /dev/shm has 64 MB, which one batch would fill.
              - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 128Gi}}
              - {name: cache, emptyDir: {}}
