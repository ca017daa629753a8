{{/* What every pod's spec has. Takes root, role, name, and values, which are the role's. */}}
{{- define "tokenbus.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false {{- /* A Service named tokenbus would set variables that are also settings. */}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch {{- /* The weight cache's folder must keep its mode. */}}
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tokenbus.labels" . | nindent 8 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with pick .values "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "tokenbus.containerSettings" -}}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The source of a volume. Takes a claim's name, which may be empty. */}}
{{- define "tokenbus.claimOrEmptyDir" -}}
{{- if . }}persistentVolumeClaim: {claimName: {{ quote . }}}{{ else }}emptyDir: {}{{ end -}}
{{- end }}

{{/* Takes root, role and name. */}}
{{- define "tokenbus.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- include "tokenbus.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenbus.labels" . | nindent 6 }}
{{- end }}
