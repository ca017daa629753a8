{{/* Each of these takes root, role, name, values, set and model. */}}

{{/* A StatefulSet never has two pods of one name, and a bus must not have two schedulers. */}}
{{- define "tokenbus.scheduler" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .name }}
  labels: {{- include "tokenbus.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .name }}
  podManagementPolicy: Parallel {{- /* With OrderedReady, a pod that never got ready blocks its own repair. */}}
  selector:
    matchLabels: {{- include "tokenbus.labels" . | nindent 6 }}
  template: {{- include "tokenbus.innerPod" . | nindent 4 }}
---
{{- /* The name resolves to the pod itself, since a bus's ports follow the model's settings. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  labels: {{- include "tokenbus.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tokenbus.labels" . | nindent 4 }}
{{- end }}

{{- define "tokenbus.members" -}}
{{- $isAutoscaled := dig "autoscaling" "enabled" false .values -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  labels: {{- include "tokenbus.labels" . | nindent 4 }}
spec:
  {{- if not $isAutoscaled }}
  replicas: {{ int .values.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "tokenbus.labels" . | nindent 6 }}
  template: {{- include "tokenbus.innerPod" . | nindent 4 }}
---
{{ include "tokenbus.disruptionBudget" . }}
{{- if $isAutoscaled }}
---
{{ include "tokenbus.autoscaler" . }}
{{- end }}
{{- end }}

{{/* The running sequences count too, or the workers would be taken away as soon as they had emptied the queue. */}}
{{- define "tokenbus.autoscaler" -}}
{{- $scaling := .values.autoscaling -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) -}}
{{- fail (printf "the workers of %s have minReplicas above maxReplicas" .model) -}}
{{- end -}}
{{- $release := .root.Release -}}
{{- $labels := printf "namespace=%q, job=\"%s-metrics\", model=%q" $release.Namespace $release.Name .model -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .name }}
  labels: {{- include "tokenbus.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ .name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs a prometheusUrl" $scaling.prometheusUrl | quote }}
        query: {{ printf "sum(max by (state) (tokenbus_model_sequences{%s}))" $labels | quote }}
        threshold: {{ int $scaling.targetSequences | quote }}
        ignoreNullValues: "false" {{- /* A failed scrape must not look like an empty queue. */}}
{{- end }}
