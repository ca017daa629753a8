# See docs/kubernetes.md. `settings`, `tenants`, and a model's `settings` and `adapters` change with no pod restart.

# The top of the config file: any flag, such as `max-concurrent-requests: 512`.
settings: {}

# By served name. Each has `settings` (its table of the config file), and may have `adapters`. Its `scheduler`,
# `tokenizer`, `detokenizer` and `worker` override the values of those names below.
# With `prefillWorker`, which overrides its `worker`, it also has pods that only prefill.
models: {}
# The model of a request that names none. Default: the first by name.
defaultModel: ""

# By name, each with its limits. A tenant's keys are the Secret's entry `tenant-NAME`. With no tenant, no key is needed.
tenants: {}

# The name of your Secret with `bus.key`, and with `hf-token`, `sdk.key` and `tenant-NAME` as needed.
secret: tokenbus-keys

# A set is the inner services of every model, at one version. The gateways use the first. An upgrade adds a second.
sets:
  - name: blue
    lightImage: tokenbus:light
    workerImage: tokenbus:worker

imagePullPolicy: IfNotPresent
imagePullSecrets: []
# Variables of every container.
env: []

drain:
  # The time that open streams get to finish. Set it to that of your longest reply.
  streamSeconds: 120
  # The time until no new connection reaches a gateway that is being deleted.
  endpointSeconds: 10
  # The time until every kubelet has delivered an edited ConfigMap.
  configSeconds: 120

# PersistentVolumeClaims that the pods share, so ReadWriteMany on several nodes. Default: an emptyDir in each pod.
claims:
  models: "" # at /models: the Hub's cache, and your own models and adapters
  cache: "" # at /cache in workers and schedulers: packed weights, compiled kernels, and any `disk-cache`

gateway:
  image: tokenbus:light
  replicas: 2
  encryptSdk: false # with the Secret's sdk.key
  resources:
    requests: {cpu: 500m, memory: 256Mi}

scheduler:
  resources:
    requests: {cpu: 500m, memory: 256Mi}

tokenizer:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

detokenizer:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

worker:
  replicas: 1
  gpus: 0 # of each pod; as many as the model's `tensor-parallel`
  gpuResource: nvidia.com/gpu
  sharedMemory: 2Gi # /dev/shm, for NCCL
  resources:
    requests: {cpu: "2", memory: 4Gi}
  autoscaling: # by KEDA, in place of `replicas`
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    targetSequences: 32 # running and waiting, for each pod
    prometheusUrl: ""

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  enabled: true

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}
