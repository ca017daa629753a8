{{- /* For each set: its config file, and the inner services of each model. */ -}}
{{- $setNames := list }}
{{- range $set := .Values.sets }}
{{- if has $set.name $setNames }}{{ fail (printf "two sets have the name %s" $set.name) }}{{ end }}
{{- $setNames = append $setNames $set.name }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-set-{{ $set.name }}
  labels: {{- include "tokenbus.releaseLabels" $ | nindent 4 }}
data:
  fleet.toml: |
    {{- include "tokenbus.configFile" (dict "root" $ "set" $set.name) | nindent 4 }}
{{- range $modelName, $model := $.Values.models }}
{{- $prefix := include "tokenbus.modelPrefix" (dict "root" $ "set" $set.name "model" $modelName) }}
{{- range $role := list "scheduler" "tokenizer" "detokenizer" "worker" }}
{{- $values := mergeOverwrite (deepCopy (get $.Values $role)) (get $model $role | default dict) }}
{{- $name := printf "%s-%s" $prefix $role }}
{{- $workload := dict "root" $ "role" $role "name" $name "values" $values "set" $set "model" $modelName }}
{{- if and (eq $role "worker") (hasKey $model "prefillWorker") }}
{{- $prefillValues := mergeOverwrite (omit (deepCopy $values) "autoscaling") (dict "replicas" 1) $model.prefillWorker }}
{{- $prefill := dict "name" (printf "%s-prefill" $prefix) "values" $prefillValues "phase" "prefill" }}
{{- $_ := set $workload "phase" "decode" }}
{{- range $key := list "root" "role" "set" "model" }}{{ $_ := set $prefill $key (get $workload $key) }}{{ end }}
---
{{ include "tokenbus.members" $prefill }}
{{- end }}
---
{{ include (ternary "tokenbus.scheduler" "tokenbus.members" (eq $role "scheduler")) $workload }}
{{- end }}
{{- end }}
{{- end }}
