{{- $me := list . "ai-mgmt-node" }}
{{- $leads := include "cellfed.hasCells" . }}
{{- /* Omitted in the direct topology, where it would never be notified that training has ended. */}}
{{- if or $leads (not (regexMatch "federation\\.topology *= *['\"]?direct" (join " " .Values.settings))) }}
apiVersion: v1
kind: Service
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  selector: {{- include "cellfed.labels" $me | nindent 4 }}
  ports:
    - { name: grpc, port: 50052 }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "cellfed.jobName" $me }}
  labels: {{- include "cellfed.labels" $me | nindent 4 }}
spec:
  backoffLimit: 20
  template:
    metadata:
      labels: {{- include "cellfed.labels" $me | nindent 8 }}
        {{- if $leads }}{{ include "cellfed.mountsRuns" . | nindent 8 }}{{ end }}
      annotations: {{- include "cellfed.scraped" . | nindent 8 }}
    spec:
      restartPolicy: OnFailure
      {{- include "cellfed.pod" . | nindent 6 }}
      {{- if $leads }}{{ include "cellfed.besideRuns" . | nindent 6 }}{{ end }}
      containers:
        - name: ai-mgmt-node
          {{- include "cellfed.container" $me | nindent 10 }}
          args:
            - ai-mgmt-node
            - --listen=0.0.0.0:50052
            - --metrics=0.0.0.0:9464
            {{- if $leads }}
            - {{ printf "--scenario=%s" .Values.scenario | quote }}
            {{- include "cellfed.settings" . | nindent 12 }}
            {{- end }}
            {{- include "cellfed.plugins" . | indent 12 }}
          ports:
            - { name: grpc, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          {{- include "cellfed.probes" 50052 | nindent 10 }}
          resources: {{ toJson .Values.aiMgmtNode.resources }}
          volumeMounts: {{- include "cellfed.nodeMounts" (list . "manager") | nindent 12 }}
            {{- if $leads }}
            - { name: runs, mountPath: /runs }
            {{- end }}
      volumes: {{- include "cellfed.nodeVolumes" (list . "manager") | nindent 8 }}
        {{- if $leads }}{{ include "cellfed.runsVolume" . | nindent 8 }}{{ end }}
        - name: state
          persistentVolumeClaim: { claimName: {{ include "cellfed.name" (list . "manager-state") }} }
{{- end }}
