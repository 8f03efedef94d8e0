{{- $me := list . "central-node" }}
{{- $several := include "cellfed.hasCells" . }}
{{- $count := int .Values.centralNode.count | default 1 }}
{{- $addresses := .Values.centralNode.addresses }}
{{- if and $addresses (not (and $several (eq (len $addresses) $count))) }}
  {{- fail "centralNode.addresses takes one address for each of several central nodes" }}
{{- end }}
# This Service routes to any central node. With several, that node redirects the subnode to its cell.
apiVersion: v1
kind: Service
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  type: {{ .Values.centralNode.serviceType }}
  selector: {{- include "cellfed.labels" $me | nindent 4 }}
  ports:
    - { name: grpc, port: 50051 }
{{- range $cell := until $count }}
{{- $own := ternary (list $ (printf "central-node-%d" $cell)) $me (not (empty $several)) }}
{{- if $several }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "cellfed.name" $own }}
  labels: {{- include "cellfed.labels" $me | nindent 4 }}
spec:
  type: {{ $.Values.centralNode.serviceType }}
  selector: {{- include "cellfed.labels" $me | nindent 4 }}
    cellfed/cell: {{ quote $cell }}
  ports:
    - { name: grpc, port: 50051 }
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "cellfed.jobName" $own }}
  labels: {{- include "cellfed.labels" $me | nindent 4 }}
spec:
  backoffLimit: 20
  template:
    metadata:
      labels: {{- include "cellfed.labels" $me | nindent 8 }}
        {{- if $several }}
        cellfed/cell: {{ quote $cell }}
        {{- else }}
        {{- include "cellfed.mountsRuns" $ | nindent 8 }}
        {{- end }}
      annotations: {{- include "cellfed.scraped" $ | nindent 8 }}
    spec:
      restartPolicy: OnFailure
      {{- include "cellfed.pod" $ | nindent 6 }}
      {{- if not $several }}{{ include "cellfed.besideRuns" $ | nindent 6 }}{{ end }}
      containers:
        - name: central-node
          {{- include "cellfed.container" $me | nindent 10 }}
          args:
            - central-node
            {{- if $several }}
            {{- $address := printf "%s:50051" (include "cellfed.name" $own) }}
            {{- if $addresses }}{{ $address = index $addresses $cell }}{{ end }}
            - --cell={{ $cell }}
            - {{ printf "--advertise=%s" $address | quote }}
            {{- include "cellfed.plugins" $ | indent 12 }}
            {{- else }}
            - {{ $.Values.scenario | quote }}
            {{- include "cellfed.settings" $ | nindent 12 }}
            {{- end }}
            - --listen=0.0.0.0:50051
            - --metrics=0.0.0.0:9464
            - --manager={{ include "cellfed.name" (list $ "ai-mgmt-node") }}:50052
            - --redis=rediss://{{ include "cellfed.name" (list $ "redis") }}:6379
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          {{- include "cellfed.probes" 50051 | nindent 10 }}
          resources: {{ toJson $.Values.centralNode.resources }}
          volumeMounts: {{- include "cellfed.nodeMounts" (list $ "central") | nindent 12 }}
            {{- if not $several }}
            - { name: runs, mountPath: /runs }
            {{- end }}
      volumes: {{- include "cellfed.nodeVolumes" (list $ "central") | nindent 8 }}
        {{- if $several }}
        - { name: state, emptyDir: {} }
        {{- else }}
        {{- include "cellfed.runsVolume" $ | nindent 8 }}
        {{- end }}
{{- end }}
