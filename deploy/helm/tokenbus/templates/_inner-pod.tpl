{{/* A probe that passes if the health file is younger than this many seconds. */}}
{{- define "tokenbus.healthFileProbe" -}}
exec:
  command: [sh, -c, "find /tmp/healthy -newermt '-{{ . }} seconds' | grep -q ."]
timeoutSeconds: 5
{{- end }}

{{/* The pod of a scheduler, tokenizer, detokenizer or worker. Takes root, role, name, values, set, model and maybe phase. */}}
{{- define "tokenbus.innerPod" -}}
{{- $chart := .root.Values -}}
{{- $isWorker := eq .role "worker" -}}
{{- $hasCache := or $isWorker (eq .role "scheduler") -}}
{{- $drainSeconds := add $chart.drain.configSeconds $chart.drain.streamSeconds -}}
{{- $resources := deepCopy .values.resources -}}
{{- if .values.gpus -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .values.gpuResource .values.gpus)) -}}
{{- end -}}
metadata:
  labels: {{- include "tokenbus.labels" . | nindent 4 }}
  {{- with .values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- include "tokenbus.podSettings" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $drainSeconds 30 }} {{- /* A worker takes --drain-timeout, 20 s. */}}
  containers:
    - name: {{ .role }}
      image: {{ ternary .set.workerImage .set.lightImage $isWorker | quote }}
      {{- include "tokenbus.containerSettings" .root | nindent 6 }}
      command: [tokenbus, {{ .role }}]
      args:
        - --config=/config/fleet.toml
        - {{ printf "--only=%s" .model | quote }}
        - --bus-key=/keys/bus.key
        - --health-file=/tmp/healthy
        {{- if eq .role "scheduler" }}
        - --bus=tcp://0.0.0.0
        {{- end }}
        {{- if $isWorker }}
        - --transfer-port=7700
        {{- end }}
        {{- with .phase }}
        - --phase={{ . }}
        {{- end }}
        {{- if .values.gpus }}
        - --device=cuda
        {{- end }}
      env:
        - {name: HOME, value: /tmp}
        - {name: HF_HOME, value: /models}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote $chart.secret }}, key: hf-token, optional: true}
        {{- if $isWorker }}
        - {name: TOKENBUS_WEIGHT_CACHE_DIR, value: /cache}
        - {name: TRITON_CACHE_DIR, value: /cache/triton}
        {{- end }}
        {{- range concat $chart.env (.values.env | default list) }}
        - {{ toJson . }}
        {{- end }}
      resources: {{ toJson $resources }}
      readinessProbe:
        {{- include "tokenbus.healthFileProbe" 10 | nindent 8 }}
        periodSeconds: 5
      {{- /* The other roles are ready only with a scheduler, so a liveness probe would end them for its fault. */}}
      {{- if eq .role "scheduler" }}
      startupProbe:
        {{- include "tokenbus.healthFileProbe" 10 | nindent 8 }}
        periodSeconds: 5
        failureThreshold: 360
      livenessProbe:
        {{- include "tokenbus.healthFileProbe" 60 | nindent 8 }}
      {{- end }}
      {{- /* Helm deletes the pods of a model or a set at once. They serve on until the gateways have left. */}}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ quote $drainSeconds }}]
      volumeMounts:
        - {name: config, mountPath: /config, readOnly: true}
        - {name: keys, mountPath: /keys, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        - {name: models, mountPath: /models}
        {{- if $hasCache }}
        - {name: cache, mountPath: /cache}
        {{- end }}
        {{- if $isWorker }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
  volumes:
    - name: config
      configMap: {name: {{ .root.Release.Name }}-set-{{ .set.name }}}
    - name: keys
      secret:
        secretName: {{ quote $chart.secret }}
        defaultMode: 288 {{- /* 0440 */}}
        items: [{key: bus.key, path: bus.key}]
    - name: tmp
      emptyDir: {}
    - name: models
      {{ include "tokenbus.claimOrEmptyDir" $chart.claims.models }}
    {{- if $hasCache }}
    - name: cache
      {{ include "tokenbus.claimOrEmptyDir" $chart.claims.cache }}
    {{- end }}
    {{- if $isWorker }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote .values.sharedMemory }}}
    {{- end }}
{{- end }}
