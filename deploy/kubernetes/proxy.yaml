apiVersion: apps/v1
kind: Deployment
metadata:
  name: thinkproxy
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: { app.kubernetes.io/name: thinkproxy }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: thinkproxy }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # The preStop sleep, plus shutdown_grace in thinkproxy.toml, plus time to send the last errors and log lines.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: thinkproxy }
      containers:
        - name: thinkproxy
          image: thinkproxy
          args: [serve, --config, /etc/thinkproxy/thinkproxy.toml]
          ports:
            - { name: http, containerPort: 8080 }
          env:
            - name: SEARCH_KEY
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: search-key }
            - name: AGENTS_KEY
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: agents-key }
            - name: SUPPORT_KEY
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: support-key }
            - name: THINKPROXY_BACKEND_KEY
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: engine-key }
            # Without it, the secret that seals thinking would be kept only in a Redis that has no disk.
            - name: THINKPROXY_SEAL_KEY
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: seal-key }
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: thinkproxy, key: redis-password }
            - name: THINKPROXY_REDIS
              value: redis://:$(REDIS_PASSWORD)@redis:6379
          volumeMounts:
            - { name: config, mountPath: /etc/thinkproxy, readOnly: true }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 30
          # /health does not depend on the engines or Redis, so their faults restart no proxy.
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # After SIGTERM the proxy refuses new requests, so the pod must have left the Service by then.
            preStop:
              sleep: { seconds: 10 }
          # One worker uses at most one core. A CPU limit would only stall its streams.
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: config
          configMap: { name: thinkproxy }
---
apiVersion: v1
kind: Service
metadata:
  name: thinkproxy
spec:
  selector: { app.kubernetes.io/name: thinkproxy }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: thinkproxy
spec:
  maxUnavailable: 1
  # No replica is ready while the engines are down, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: thinkproxy }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: thinkproxy
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: thinkproxy }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
  behavior:
    # A replica that is removed ends the replies which outlast its drain, so they go one at a time.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 120 }
