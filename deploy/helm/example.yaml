# A team's fleet: helm install tokenbus deploy/helm/tokenbus -f deploy/helm/example.yaml. See docs/kubernetes.md.
defaultModel: chat

models:
  chat:
    settings:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      max-loras: 4
    worker:
      replicas: 2
      gpus: 1
  embed:
    settings:
      model: sentence-transformers/all-MiniLM-L6-v2
  rerank:
    settings:
      model: cross-encoder/ms-marco-MiniLM-L6-v2

tenants:
  search:
    weight: 2
  batch:
    max-concurrent-requests: 64
    tokens-per-minute: 1000000
