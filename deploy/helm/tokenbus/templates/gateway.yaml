{{- $values := .Values.gateway }}
{{- $workload := dict "root" . "role" "gateway" "name" (printf "%s-gateway" .Release.Name) "values" $values -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $workload.name }}
  labels: {{- include "tokenbus.gatewayLabels" . | nindent 4 }}
spec:
  replicas: {{ int $values.replicas }}
  minReadySeconds: 5 {{- /* A new gateway joins the buses before an old one leaves. */}}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "tokenbus.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenbus.gatewayLabels" . | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "tokenbus.podSettings" $workload | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drain.endpointSeconds .Values.drain.streamSeconds 15 }}
      containers:
        - name: gateway
          image: {{ quote $values.image }}
          {{- include "tokenbus.containerSettings" . | nindent 10 }}
          command: [tokenbus, gateway]
          args:
            - --config=/config/fleet.toml
            - --bus-key=/keys/bus.key
            - --host=0.0.0.0
            - --port=8000
            - --zmq-port=5555
            - --metrics-port=9090
            {{- if $values.encryptSdk }}
            - --sdk-key=/keys/sdk.key
            {{- end }}
          {{- with concat .Values.env ($values.env | default list) }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: sdk, containerPort: 5555}
            - {name: metrics, containerPort: 9090}
          resources: {{ toJson $values.resources }}
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- /* SIGTERM stops admission, so it must wait until the Service sends no more connections here. */}}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.drain.endpointSeconds | quote }}]
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $workload.name }}}
        - name: keys
          secret:
            secretName: {{ quote .Values.secret }}
            defaultMode: 288 {{- /* 0440 */}}
        - name: tmp
          emptyDir: {}
---
{{ include "tokenbus.disruptionBudget" $workload }}
