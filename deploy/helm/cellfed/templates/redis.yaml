{{- $me := list . "redis" }}
apiVersion: v1
kind: Service
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  selector: {{- include "cellfed.labels" $me | nindent 4 }}
  ports:
    - { name: rediss, port: 6379 }
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cellfed.metadata" $me | nindent 2 }}
spec:
  strategy: { type: Recreate } # two concurrent instances would partition the subscribers
  selector:
    matchLabels: {{- include "cellfed.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cellfed.labels" $me | nindent 8 }}
    spec:
      {{- include "cellfed.pod" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          {{- include "cellfed.confined" . | nindent 10 }}
          command: [redis-server, /keys/redis/redis.conf]
          args: [
            --save, "", --port, "0", --tls-port, "6379", --tls-auth-clients, "no",
            --tls-cert-file, /keys/redis/certificate.pem, --tls-key-file, /keys/redis/private_key.pem
          ]
          ports:
            - { name: rediss, containerPort: 6379 }
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            timeoutSeconds: 5
            exec:
              command:
                - sh
                - -c
                - >-
                  REDISCLI_AUTH=`cut -d ' ' -f 2 /keys/redis/redis.conf`
                  redis-cli --tls --cacert /keys/redis/authority.pem ping | grep -q PONG
          {{- end }}
          resources: {{ toJson .Values.redis.resources }}
          volumeMounts:
            - { name: keys, mountPath: /keys/redis, readOnly: true }
      volumes: {{- include "cellfed.keysVolume" $me | nindent 8 }}
