{{- $me := list . "viewer" }}
apiVersion: v1
kind: Service
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  selector: {{- include "cellfed.labels" $me | nindent 4 }}
  ports:
    - { name: http, port: 8080 }
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "cellfed.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cellfed.labels" $me | nindent 8 }}
        {{- include "cellfed.mountsRuns" . | nindent 8 }}
    spec:
      {{- include "cellfed.pod" . | nindent 6 }}
      {{- include "cellfed.besideRuns" . | nindent 6 }}
      containers:
        - name: viewer
          {{- include "cellfed.container" $me | nindent 10 }}
          args:
            - view
            # `kubectl port-forward` can connect to loopback. Other pods cannot, even without a network policy.
            - --host={{ if .Values.viewer.isolated }}127.0.0.1{{ else }}0.0.0.0{{ end }}
            - --port=8080
            {{- range .Values.viewer.allowHosts }}
            - {{ printf "--allow-host=%s" . | quote }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8080 }
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            timeoutSeconds: 5
            failureThreshold: 6
            exec:
              command:
                - python
                - -c
                - import urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:8080/healthz')
          {{- end }}
          resources: {{ toJson .Values.viewer.resources }}
          volumeMounts:
            - { name: runs, mountPath: /runs, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- include "cellfed.runsVolume" . | nindent 8 }}
{{- if .Values.viewer.isolated }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cellfed.labels" $me | nindent 6 }}
  policyTypes: [Ingress]
{{- end }}
